"""A model's state and its quantisation config, as ModelOpt exports them."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

from .._library.checkpoint.tensors import Projection, to_modelopt
from .._library.layout import GROUP
from .layers import FusedExperts, FusedMLP, PackedLinear
from .restoring import EXPERT_NAMINGS

_Layer = PackedLinear | FusedMLP | FusedExperts


def export_state(model: nn.Module) -> dict[str, Tensor]:
    """The model's state under its original modules' names, with each expert apart.

    Each packed layer moves to the CPU as soon as it is copied, so a full GPU can save.
    """
    expert_names = _expert_names(model)

    def rewrite(layer: Any, state: dict[str, Tensor], prefix: str, _metadata: Any) -> None:
        keys = list(_trailing_keys(state, prefix))
        own = {key.removeprefix(prefix): state.pop(key) for key in keys}
        for stem, projection in _projections(layer, expert_names):
            for key, tensor in to_modelopt(projection, prefix + stem).items():
                state[key] = tensor.to("cpu", copy=True)
        if isinstance(layer, FusedMLP):
            for key, tensor in own.items():
                child, _, leaf = key.partition(".")
                if child == "down_proj":
                    state[f"{prefix}{layer.form.down}.{leaf}"] = tensor

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, _Layer):
                hooks.enter_context(module.register_state_dict_post_hook(rewrite))
        return model.state_dict()


def export_scheme(model: Any) -> dict[str, Any]:
    """config.json's quantization_config."""
    has_factor: dict[str, bool] = {}
    unquantised: dict[str, Tensor] = {}
    downs: dict[str, str] = {}  # A FusedMLP has its own name for down.
    for name, module in model.named_modules():
        name = downs.get(name, name)
        if isinstance(module, FusedMLP):
            downs[f"{name}.down_proj"] = f"{name}.{module.form.down}"
            fixed = module.gate_proj.has_input_scale
            has_factor |= {f"{name}.{child}": fixed for child in module.form.inputs}
        elif isinstance(module, PackedLinear | FusedExperts):
            has_factor[name] = isinstance(module, PackedLinear) and module.has_input_scale
        for leaf, parameter in module.named_parameters(recurse=False):
            unquantised[f"{name}.{leaf}".lstrip(".")] = parameter.detach().to("meta")

    def stored_stems(tensors: dict[str, Tensor]) -> list[str]:
        stored = revert_weight_conversion(model, tensors) if tensors else {}
        return sorted({key.rpartition(".")[0] for key, t in stored.items() if t.dim() > 1})

    matrix = torch.empty(0, 0)
    layers = {
        stem: {"quant_algo": algorithm, "group_size": GROUP}
        for algorithm, fixed in (("NVFP4", True), ("W4A16_NVFP4", False))
        for stem in stored_stems(
            {f"{n}.weight": matrix for n in has_factor if has_factor[n] == fixed}
        )
    }
    scheme = {"quant_method": "modelopt", "ignore": stored_stems(unquantised)}
    if len(set(has_factor.values())) > 1:
        return scheme | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    return scheme | next(iter(layers.values()))


def _trailing_keys(state: dict[str, Tensor], prefix: str) -> Iterator[str]:
    """A module's keys, just after it has added them."""
    for key in reversed(state):
        if not key.startswith(prefix):
            return
        yield key


def _expert_names(model: Any) -> tuple[str, ...]:
    """What this architecture's checkpoints call gate, up and down."""
    patterns = (p for c in get_model_conversion_mapping(model) for p in c.source_patterns)
    return EXPERT_NAMINGS[any("experts" in pattern and "w1" in pattern for pattern in patterns)]


def _projections(layer: _Layer, expert_names: tuple[str, ...]) -> Iterator[tuple[str, Projection]]:
    if isinstance(layer, PackedLinear):
        yield "", layer.projection()
    elif isinstance(layer, FusedExperts):
        for name, weight in zip(expert_names, layer.packed(), strict=True):
            stack = weight.projection()
            for e, parts in enumerate(zip(stack.codes, stack.scales, stack.factor, strict=True)):
                yield f"{e}.{name}.", Projection(*parts)
    else:
        gate, up = projections = [weight.projection() for weight in layer.packed()]
        if len(layer.form.inputs) == 1:  # They came as one tensor, so they share their factors.
            codes, scales = torch.cat([gate.codes, up.codes]), torch.cat([gate.scales, up.scales])
            projections = [replace(gate, codes=codes, scales=scales)]
        yield from zip((f"{name}." for name in layer.form.inputs), projections, strict=True)
