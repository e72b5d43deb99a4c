"""Makes working layers of a checkpoint's tensors: packed if they are NVFP4, 16-bit if FP8."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from .._library.checkpoint.tensors import parse_experts, parse_linear
from .._library.layout import to_blocked
from .._library.operators import dequantize
from . import forms
from .layers import FusedExperts, LoopedExperts, PackedLinear, swap
from .slots import StoredLayer

Tensors = Mapping[str, Tensor]

# An expert's linear layers, with down last.
EXPERT_NAMINGS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("gate_up_proj", "down_proj"),
    ("up_proj", "down_proj"),
)
_FP8_SCALES = ("weight_scale", "weight_scale_inv")  # Both multiply.


def is_packed(tensor: Tensor) -> bool:
    return tensor.dtype == torch.uint8 and tensor.dim() > 1


@dataclass
class Restorer:
    dtype: torch.dtype
    quantize_input: bool | None
    expanded: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # By format.

    def restore(self, model: nn.Module, layer: StoredLayer) -> None:
        module: Any = model.get_submodule(layer.name)
        tensors = layer.empty_slots(model)
        if forms.is_experts(module):
            new = self._experts(module, tensors, layer.prefix)
        else:
            new = self._linear(
                module, tensors, layer.prefix, forms.is_only_called(model, layer.name)
            )
        if new is not module:
            swap(model, layer.name, new)

    def _linear(self, module: Any, tensors: Tensors, prefix: str, packs: bool = True) -> nn.Module:
        """A packed layer, or else `module` with its weights."""
        bias = tensors.get(prefix + "bias")
        if (bias is None) != (getattr(module, "bias", None) is None):
            raise ValueError(
                f"the checkpoint lacks {prefix}bias"
                if bias is None
                else f"{prefix}bias is a bias, but the model has none there"
            )
        if bias is not None:
            _require_shape(prefix + "bias", bias.shape, module.bias.shape)
            bias = bias.to(self.dtype)

        if any(map(is_packed, tensors.values())):
            projection = replace(parse_linear(tensors, prefix), bias=bias)
            n, half_k = projection.codes.shape
            _require_shape(prefix[:-1], (n, 2 * half_k), module.weight.shape)
            if packs:
                return PackedLinear(projection, self.quantize_input)
            weight = dequantize(projection.codes, to_blocked(projection.scales), projection.factor)
            self.expanded["NVFP4, since the model needs their weights"].append(prefix[:-1])
        else:
            weight = self._unpacked(tensors, prefix)
            _require_shape(prefix[:-1], weight.shape, module.weight.shape)
        module.weight = nn.Parameter(weight.to(self.dtype))
        if bias is not None:
            module.bias = nn.Parameter(bias)
        return module

    def _unpacked(self, tensors: Tensors, prefix: str) -> Tensor:
        """The weights of an FP8 layer, or of a 16-bit expert among quantised ones."""
        leaves = {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}
        weight, others = leaves.get("weight"), leaves.keys() - {"weight", "bias", "input_scale"}
        if weight is not None and weight.dim() == 2 and weight.is_floating_point():
            if weight.itemsize > 1 and not others:
                return weight
            if weight.itemsize == 1 and len(others) == 1 and (leaf := min(others)) in _FP8_SCALES:
                self.expanded["FP8"].append(prefix[:-1])
                return _expand_fp8(weight, leaves[leaf], prefix + leaf)
        found = ", ".join(f"{leaf} ({tensor.dtype})" for leaf, tensor in sorted(leaves.items()))
        raise ValueError(f"{prefix[:-1]} must be NVFP4, FP8 or unquantised, but holds {found}")

    def _experts(self, module: Any, tensors: Tensors, prefix: str) -> nn.Module:
        gate = forms.experts_gate(module, next(iter(tensors.values())).device)
        apart: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            apart[key.rpartition(".")[0] + "."][key] = tensor
        packed = [any(map(is_packed, linear.values())) for linear in apart.values()]
        count, k, n = module.down_proj.shape

        if gate and all(packed) and FusedExperts.takes(module.down_proj):
            projections = parse_experts(tensors, prefix)
            *stack, half_n = projections[2].codes.shape
            _require_shape(f"{prefix}*'s down", (*stack, 2 * half_n), (count, k, n))
            return FusedExperts(projections, gate)

        names = _expert_naming(apart, prefix, count, module.has_gate)
        rows = n * (1 + module.has_gate) // (len(names) - 1)

        def linear(expert: int, name: str) -> Any:
            stem, sizes = f"{prefix}{expert}.{name}.", (n, k) if name == names[-1] else (k, rows)
            return self._linear(nn.Linear(*sizes, bias=False, device="meta"), apart.pop(stem), stem)

        experts = [{name: linear(expert, name) for name in names} for expert in range(count)]
        if any(packed):
            return LoopedExperts(experts, forms.experts_activation(module))
        first = "gate_up_proj" if module.has_gate else "up_proj"
        for parameter, parts in ((first, names[:-1]), ("down_proj", names[-1:])):
            weights = [torch.cat([expert[name].weight for name in parts]) for expert in experts]
            setattr(module, parameter, nn.Parameter(torch.stack(weights).detach()))
        return module


def _expert_naming(stems: Mapping[str, Any], prefix: str, count: int, gated: bool) -> Sequence[str]:
    namings = EXPERT_NAMINGS[:-1] if gated else EXPERT_NAMINGS[-1:]
    names = next((names for names in namings if f"{prefix}0.{names[0]}." in stems), namings[0])
    wanted = {f"{prefix}{expert}.{name}." for expert in range(count) for name in names}
    if absent := wanted - stems.keys():
        raise ValueError(f"the checkpoint lacks {min(absent)[:-1]}")
    if extra := stems.keys() - wanted:
        raise ValueError(f"{min(extra)[:-1]} is no part of the model's {count} experts")
    return names


def _require_shape(name: str, shape: Sequence[int], wanted: Sequence[int]) -> None:
    if tuple(shape) != tuple(wanted):
        raise ValueError(f"{name} must be {tuple(wanted)} in this model, but is {tuple(shape)}")


def _expand_fp8(weight: Tensor, stored: Tensor, key: str) -> Tensor:
    """Takes one scale for the tensor, for each row, or for each block of a power of two a side."""
    if not stored.is_floating_point() or not stored.float().isfinite().all():
        raise ValueError(f"{key} must hold finite floats, but is {stored.dtype} and does not")
    scales = stored.float().reshape(len(stored) if stored.dim() else 1, -1)
    for axis, (size, count) in enumerate(zip(weight.shape, scales.shape, strict=True)):
        block = 1 << (-(-size // count) - 1).bit_length()
        if -(-size // block) != count:
            raise ValueError(
                f"{key} must have a scale for the tensor, each row or each block of "
                f"{tuple(weight.shape)}, but is {tuple(stored.shape)}"
            )
        if count > 1:
            scales = scales.repeat_interleave(block, axis).narrow(axis, 0, size)
    return weight.float() * scales
