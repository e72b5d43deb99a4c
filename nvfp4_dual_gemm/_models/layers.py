"""The library's layers as a transformers model calls them, and how they get into one.

Pickles of whole models name this file and its classes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._library.checkpoint.tensors import Projection
from .._library.experts import NVFP4Experts
from .._library.linear import NVFP4Linear
from .._library.options import InputChoice
from .._library.swiglu import NVFP4SwiGLU
from .gate_probes import Gate, MLPForm, mlp_form

# Where nn.Module keeps the hooks that run around a call.
_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
_HOOK_OPTIONS = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_is_full_backward_hook",
)


class PackedLinear(NVFP4Linear):
    def __init__(self, projection: Projection, quantize_input: InputChoice) -> None:
        n, half_k = projection.codes.shape
        super().__init__(2 * half_k, n, quantize_input=quantize_input, device="meta")
        self.hold(projection)


class FusedMLP(NVFP4SwiGLU):
    """A whole MLP: gate and up in one kernel, then `down_proj`, which may be any linear layer."""

    def __init__(self, form: MLPForm, inputs: Sequence[PackedLinear], down: nn.Module) -> None:
        projections = [linear.projection() for linear in inputs]
        if len(projections) == 1:
            (both,) = projections
            halves = zip(both.codes.chunk(2), both.scales.chunk(2), strict=True)
            projections = [replace(both, codes=codes, scales=scales) for codes, scales in halves]
        k, n = inputs[0].in_features, len(projections[0].codes)
        super().__init__(k, n, **form.gate._asdict(), device="meta")
        self.hold(projections, copy_codes=False)
        self.form, self.down_proj = form, down
        self.quantize_input = inputs[0].requested_input

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:  # type: ignore[override]
        (x,) = (*args, *kwargs.values())  # Each model has its own name for it.
        return self.down_proj(super().forward(x, into=self.down_proj))


class FusedExperts(NVFP4Experts):
    """NVFP4Experts with transformers' names for the arguments."""

    def __init__(
        self, projections: Sequence[Projection], gate: Gate, quantize_input: InputChoice
    ) -> None:
        count, n, half_k = projections[0].codes.shape
        super().__init__(count, 2 * half_k, n, **gate._asdict(), device="meta")
        self.hold(projections)
        self.quantize_input = quantize_input

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        return super().forward(hidden_states, top_k_index, top_k_weights)


class LoopedExperts(nn.ModuleList):
    """Experts that NVFP4Experts cannot compute, run one at a time. Each is its linear layers."""

    def __init__(
        self, experts: Iterable[dict[str, nn.Module]], activate: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__(map(nn.ModuleDict, experts))
        self.num_experts = len(self)
        object.__setattr__(self, "activate", activate)  # Not a child, or it would be an expert.

    @torch.compiler.disable
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert in set(top_k_index.unique().tolist()) & set(range(len(self))):
            tokens, choices = torch.where(top_k_index == expert)
            *firsts, down = self[expert].children()
            x = hidden_states[tokens]
            hidden = self.activate(torch.cat([first(x) for first in firsts], -1))  # type: ignore[operator]
            total.index_add_(0, tokens, down(hidden).float() * top_k_weights[tokens, choices, None])
        return total.to(hidden_states.dtype)


PackedLayer = PackedLinear | FusedMLP | FusedExperts


def original_modules(model: nn.Module) -> dict[str, nn.Module]:
    """`named_modules`, with each FusedMLP's down projection under the name that it had."""
    modules: dict[str, nn.Module] = {}
    downs: dict[str, str] = {}
    for name, module in model.named_modules():
        if isinstance(module, FusedMLP):
            downs[f"{name}.down_proj"] = f"{name}.{module.form.down}"
        if name in downs or not isinstance(modules.get(name.rpartition(".")[0]), FusedMLP):
            modules[downs.get(name, name)] = module
    return modules


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(part, hooks) for part in module.modules() for hooks in _HOOKS)


def swap(model: nn.Module, name: str, new: nn.Module) -> None:
    """The new module takes the old one's hooks, and their handles still remove them."""
    old = model.get_submodule(name)
    model.set_submodule(name, new.train(old.training))
    vars(new).update({key: vars(old)[key] for key in _HOOKS + _HOOK_OPTIONS})
    # In a model that is spread over devices, this hook brings the inputs to the right one.
    if hook := getattr(old, "_hf_hook", None):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, hook)


def fuse_mlps(model: nn.Module) -> None:
    parents = (n.rpartition(".")[0] for n, m in model.named_modules() if type(m) is PackedLinear)
    for name in dict.fromkeys(parents):
        mlp = model.get_submodule(name)
        if isinstance(mlp, nn.ModuleDict | nn.ModuleList) or has_hooks(mlp):
            continue  # Hooks may want the very results that fusing never forms.
        form = mlp_form(mlp)
        if form and _can_fuse(inputs := [getattr(mlp, child) for child in form.inputs]):
            swap(model, name, FusedMLP(form, inputs, getattr(mlp, form.down)))


def _can_fuse(inputs: Sequence[Any]) -> bool:
    return all(
        isinstance(linear, PackedLinear)
        and linear.bias is None
        and linear.out_features * len(inputs) % 2 == 0
        and linear.has_input_scale == inputs[0].has_input_scale
        for linear in inputs
    )
