"""Makes working layers of a checkpoint's tensors: packed if they are NVFP4, 16-bit if FP8."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from .._library.checkpoint.config import Config
from .._library.checkpoint.tensors import expert_first, parse_experts, parse_linear
from .._library.options import InputChoice
from .expanding import Expanded, Format, Tensors, is_packed
from .experts_interface import GATED_NAMINGS, UNGATED_NAMING, experts_activation, first_stack
from .gate_probes import experts_gate
from .layers import FusedExperts, LoopedExperts, PackedLinear, swap
from .origin import Origin
from .stored_layers import StoredLayer
from .weight_reads import is_only_called

_EXPANSIONS = {
    "FP8": "are expanded to 16 bits from FP8",
    "NVFP4": "are expanded to 16 bits from NVFP4, since the model needs their weights",
}
_LOOP = "run their experts one at a time, slowly and in no CUDA graph, since "

_log = logging.getLogger("nvfp4_dual_gemm")


@dataclass
class _Loaded:
    """A layer, or one linear layer of an expert, whose tensors have reached their device."""

    name: str
    prefix: str
    tensors: dict[str, Tensor]
    stored: Tensors  # The same in the files, among others.
    dtype: torch.dtype


@dataclass
class Restorer:
    model: Any
    config: Config
    origin: Origin  # This is told what it must keep.
    followers: Mapping[str, str]  # Each tied parameter that is not stored, with the one that is.
    quantize_input: InputChoice
    outcomes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def restore(self, stored: StoredLayer) -> None:
        name, module = stored.name, self.model.get_submodule(stored.name)
        tensors, is_fp32 = stored.empty_slots(self.model)
        dtype = torch.float32 if is_fp32 else self.model.config.dtype
        layer = _Loaded(name, stored.prefix, tensors, stored.tensors, dtype)
        is_shared = not {f"{name}.weight", f"{name}.down_proj"}.isdisjoint(self.followers.values())
        packs = not (is_fp32 or is_shared)
        if isinstance(module, nn.Linear | nn.Embedding):
            if leader := self.followers.get(f"{name}.bias"):
                tensors[layer.prefix + "bias"] = self.model.get_parameter(leader).detach()
            new = self._linear(module, layer, packs and is_only_called(self.model, name))
        else:
            new = self._experts(module, layer, packs)
        if new is not module:
            swap(self.model, name, new)

    def report(self) -> None:
        for outcome, names in self.outcomes.items():
            _log.warning(f"nvfp4_dual_gemm: {len(names)} layers, such as {names[0]}, {outcome}")

    def _linear(self, module: Any, layer: _Loaded, packs: bool, expert: bool = False) -> nn.Module:
        """A packed layer, or else `module` with its weights."""
        prefix, shape = layer.prefix, module.weight.shape
        self.origin.keys |= {f"{layer.name}.{leaf}": prefix + leaf for leaf in ("weight", "bias")}
        bias = _take_bias(layer, getattr(module, "bias", None))
        if packs and is_packed(layer.tensors):
            projection = replace(parse_linear(layer.tensors, prefix, expert=expert), bias=bias)
            n, half_k = projection.codes.shape
            _require_shape(prefix[:-1], (n, 2 * half_k), shape)
            return PackedLinear(projection, self.config.input_choice(prefix, self.quantize_input))
        module.weight = nn.Parameter(self._expand(layer, shape, f"{layer.name}.weight", ()))
        if bias is not None:
            module.bias = nn.Parameter(bias)
        return module

    def _expand(self, layer: _Loaded, shape: Sequence[int], key: str, part: Any) -> Tensor:
        """The weights that go to `part` of the parameter `key`."""
        form = Format.of(layer.tensors, layer.prefix, self.config)
        weight = form.decode(layer.tensors).to(layer.dtype)
        _require_shape(layer.prefix[:-1], weight.shape, shape)
        stored = {name: layer.stored[name] for name in layer.tensors}
        self.origin.expanded.append(Expanded(key, part, stored, form))
        if form.name:
            self.outcomes[_EXPANSIONS[form.name]].append(layer.prefix[:-1])
        return weight

    def _experts(self, module: Any, layer: _Loaded, packs: bool) -> nn.Module:
        prefix, (count, k, n) = layer.prefix, module.down_proj.shape
        self.origin.keys[f"{layer.name}.0.down_proj.weight"] = f"{prefix}0.down_proj.weight"
        linears = _linears_of(layer)
        namings = GATED_NAMINGS if module.has_gate else (UNGATED_NAMING,)
        names = next((names for names in namings if f"0.{names[0]}" in linears), namings[0])
        packed = [packs and is_packed(linear.tensors) for linear in linears.values()]
        gate = experts_gate(module, next(iter(layer.tensors.values())).device)

        if gate and all(packed):
            projections = parse_experts(layer.tensors, prefix, gated=module.has_gate)
            *sizes, half_n = projections[-1].codes.shape
            _require_shape(f"{prefix}*'s down", (*sizes, 2 * half_n), (count, k, n))
            if len(names) == len(projections):
                self.origin.expert_names[layer.name] = names
            choice = self.config.input_choice(prefix, self.quantize_input)
            return FusedExperts(projections, gate, choice)

        _require_each_apart(prefix, linears, names, count)
        rows = n * (1 + module.has_gate) // (len(names) - 1)
        shapes = {name: (k, n) if name == names[-1] else (rows, k) for name in names}
        if not any(packed):
            self._stack(module, layer.name, linears, shapes, first_stack(module), names[:-1])
            self._stack(module, layer.name, linears, shapes, "down_proj", names[-1:])
            return module

        def linear(expert: int, name: str) -> nn.Module:
            empty = nn.Linear(*shapes[name][::-1], bias=False, device="meta")
            return self._linear(empty, linears[f"{expert}.{name}"], packs=True, expert=True)

        cause = "some are not NVFP4" if gate else "the kernels lack their activation"
        self.outcomes[_LOOP + cause].append(prefix[:-1])
        experts = [{name: linear(expert, name) for name in names} for expert in range(count)]
        return LoopedExperts(experts, experts_activation(module))

    def _stack(
        self,
        module: Any,
        owner: str,
        linears: Mapping[str, _Loaded],
        shapes: Mapping[str, tuple[int, int]],
        stack: str,
        names: Sequence[str],
    ) -> None:
        """Fills one of the module's stacks. Each expert's rows are its layers `names`, in order."""
        weights = []
        for expert in range(len(module.down_proj)):
            for place, name in enumerate(names):
                linear, (rows, columns) = linears[f"{expert}.{name}"], shapes[name]
                _take_bias(linear, None)
                part = expert, slice(place * rows, (place + 1) * rows)
                weights.append(self._expand(linear, (rows, columns), f"{owner}.{stack}", part))
        setattr(module, stack, nn.Parameter(torch.cat(weights).view_as(getattr(module, stack))))


def _take_bias(layer: _Loaded, wanted: Tensor | None) -> Tensor | None:
    key = layer.prefix + "bias"
    bias = layer.tensors.pop(key, None)
    if bias is None and wanted is not None:
        raise ValueError(f"the checkpoint lacks {key}")
    if bias is None:
        return None
    if wanted is None:
        raise ValueError(f"{key} is a bias, but the model has none there")
    if not bias.is_floating_point() or bias.itemsize == 1:
        raise ValueError(f"{key} must be unquantised, but is {bias.dtype}")
    _require_shape(key, bias.shape, wanted.shape)
    return bias.to(layer.dtype)


def _linears_of(experts: _Loaded) -> dict[str, _Loaded]:
    """By their paths, such as "7.down_proj"."""
    linears: dict[str, _Loaded] = {}
    stored: dict[str, Tensor] = {}
    for key, tensor in experts.tensors.items():
        name = expert_first(key.removeprefix(experts.prefix))
        path = name.rpartition(".")[0]
        new = _Loaded(
            f"{experts.name}.{path}", f"{experts.prefix}{path}.", {}, stored, experts.dtype
        )
        linears.setdefault(path, new).tensors[experts.prefix + name] = tensor
        stored[experts.prefix + name] = experts.stored[key]
    return linears


def _require_each_apart(
    prefix: str, linears: Mapping[str, _Loaded], names: Sequence[str], count: int
) -> None:
    if not any(path[:1].isdigit() for path in linears):
        raise ValueError(
            f"{prefix[:-1]} must be stored expert by expert, since it cannot run on NVFP4Experts: "
            "it is tied, is not all NVFP4 or has another activation, but holds "
            + min(key for linear in linears.values() for key in linear.tensors)
        )
    wanted = {f"{expert}.{name}" for expert in range(count) for name in names}
    if extra := linears.keys() - wanted:
        key = min(linears[min(extra)].tensors)
        raise ValueError(f"{key} is no part of the model's {count} experts")
    if absent := wanted - linears.keys():
        raise ValueError(f"the checkpoint lacks {prefix}{min(absent)}")


def _require_shape(name: str, shape: Sequence[int], wanted: Sequence[int]) -> None:
    if tuple(shape) != tuple(wanted):
        raise ValueError(f"{name} must be {tuple(wanted)} in this model, but is {tuple(shape)}")
