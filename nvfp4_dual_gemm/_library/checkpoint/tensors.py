"""Projections, from their tensors as ModelOpt or compressed-tensors stores them.

Both keep packed codes (N, K/2) as uint8 and row-major scales (N, K/16) as float8_e4m3fn. They
differ in their key names, and in whether the per-tensor factors multiply or divide. Every prefix
here is empty or ends in a dot.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..arithmetic import E4M3_NAN
from ..layout import GROUP

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Projection:
    """Weights equal to codes * scales * factor. Those of experts have a leading axis of E."""

    codes: Tensor  # (N, K/2) uint8
    scales: Tensor  # (N, K/16) float8_e4m3fn
    factor: Tensor  # () fp32
    input_factor: Tensor | None = None  # () fp32, a multiplier. An uncalibrated expert's is 0.
    bias: Tensor | None = None  # (N,)


@dataclass(frozen=True)
class _Layout:
    codes: str
    weight_factor: str
    input_factor: str
    divides: bool
    scales: str = "weight_scale"


_MODELOPT = _Layout("weight", "weight_scale_2", "input_scale", divides=False)
_COMPRESSED = _Layout("weight_packed", "weight_global_scale", "input_global_scale", divides=True)

# Where there is one name for gate and up, they are fused, with the gate's rows first.
_GATE_UP_NAMES = (("gate_proj", "up_proj"), ("gate_up_proj",), ("w1", "w3"))
_UP_NAMES = (("up_proj",),)
_DOWN_NAMES = (("down_proj",), ("w2",))

# What no layer's result depends on: the factors of a quantised attention cache, the ranges that
# calibration saw, and the router's bias, which some models store among the experts.
_UNUSED = re.compile(
    r"(^|\.)([qkv]_(scale|zero_point)|[kv]_proj\.[kv]_bias|prob_scale|\w+_quantizer\._amax"
    r"|e_score_correction_bias|expert_bias)$"
)


def is_unused(key: str) -> bool:
    """Whether the tensor may stand beside a layer's own without changing what it computes."""
    return _UNUSED.search(key) is not None


def _stems(prefix: str, namings: Sequence[Sequence[str]]) -> tuple[str, ...]:
    return tuple(f"{prefix}{name}." for naming in namings for name in naming)


def gate_up_stems(prefix: str) -> tuple[str, ...]:
    """What the keys of a gate or up projection can start with."""
    return _stems(prefix, _GATE_UP_NAMES)


def require_plain_mlp(tensors: Tensors, prefix: str) -> None:
    """Anything beside gate, up and down, such as a norm or a vector of scales, acts on the gate."""
    stems = _stems(prefix, _GATE_UP_NAMES + _DOWN_NAMES)
    for key in tensors:
        if not (key.startswith(stems) or is_unused(key)):
            raise ValueError(f"{key} is no part of a plain gated MLP, and cannot be ignored")


def parse_linear(
    tensors: Tensors, prefix: str, *, stacked: bool = False, expert: bool = False
) -> Projection:
    layout = _layout(tensors, [prefix])
    return _projections(tensors, prefix, layout, 1, stacked, expert or stacked)[0]


def parse_gate_up(tensors: Tensors, prefix: str) -> list[Projection]:
    stems = _stems_present(tensors, prefix, _GATE_UP_NAMES)
    gate, up = _parse_parts(tensors, stems, 2, False, expert=False)
    if (gate.input_factor is None) != (up.input_factor is None):
        stem = stems[0 if gate.input_factor is None else 1]
        raise ValueError(f"the checkpoint lacks {stem}{_layout(tensors, stems).input_factor}")
    return [gate, up]


def parse_experts(tensors: Tensors, prefix: str, *, gated: bool = True) -> list[Projection]:
    """Gate, up and down, or with no gate the last two, from experts stored apart or stacked."""
    apart: dict[int, dict[str, Tensor]] = defaultdict(dict)
    stacked = {}
    for key, tensor in tensors.items():
        if not key.startswith(prefix) or is_unused(key):
            continue
        name = expert_first(key.removeprefix(prefix))
        if number := re.match(r"(\d+)\.", name):
            if prefix + name in apart[int(number[1])]:
                raise ValueError(f"{key} is stored a second time, with the other order of names")
            apart[int(number[1])][prefix + name] = tensor
        else:  # ModelOpt names a stack as the parameter was: down_proj, down_proj_weight_scale.
            name = re.sub(r"^(\w+_proj)_(?=\w)", r"\1.", re.sub(r"_proj$", "_proj.weight", name))
            stacked[prefix + name] = tensor
    if not apart:
        return _parse_expert(stacked, prefix, gated, stacked=True)
    if stacked:
        raise ValueError(f"{min(stacked)} stands beside experts that are stored apart")
    if absent := set(range(len(apart))) - apart.keys():
        raise ValueError(f"the checkpoint lacks the expert {prefix}{min(absent)}")

    mlps = [_parse_expert(apart[e], f"{prefix}{e}.", gated, False) for e in range(len(apart))]
    for e, (first, *_) in enumerate(mlps):
        name = f"{prefix}{e}'s {'gate' if gated else 'up'}"
        _require_shape(name, first.codes, mlps[0][0].codes.shape, "the first's shape")
    return [stack_experts(each) for each in zip(*mlps, strict=True)]


def expert_first(name: str) -> str:
    """Turns gate_proj.7.weight, as ModelOpt stores some experts, into 7.gate_proj.weight."""
    return re.sub(r"^([a-z]\w*)\.(\d+)\.", r"\2.\1.", name)


def join_scales(join: Callable[[list[Tensor]], Tensor], scales: Sequence[Tensor]) -> Tensor:
    """As bytes, since a CPU under autocast refuses to stack or concatenate 8-bit floats."""
    return join([each.view(torch.uint8) for each in scales]).view(torch.float8_e4m3fn)


def stack_experts(experts: Sequence[Projection]) -> Projection:
    inputs = [
        torch.zeros_like(p.factor) if p.input_factor is None else p.input_factor for p in experts
    ]
    return Projection(
        torch.stack([p.codes for p in experts]),
        join_scales(torch.stack, [p.scales for p in experts]),
        torch.stack([p.factor for p in experts]),
        torch.stack(inputs) if any(p.input_factor is not None for p in experts) else None,
    )


def to_modelopt(projection: Projection, prefix: str) -> dict[str, Tensor]:
    """What `parse_linear` reads back."""
    tensors = {
        _MODELOPT.codes: projection.codes,
        _MODELOPT.scales: projection.scales,
        _MODELOPT.weight_factor: projection.factor,
        _MODELOPT.input_factor: projection.input_factor,
        "bias": projection.bias,
    }
    return {prefix + name: tensor for name, tensor in tensors.items() if tensor is not None}


def _parse_expert(tensors: Tensors, prefix: str, gated: bool, stacked: bool) -> list[Projection]:
    """Takes tensors that all lie under `prefix`."""
    firsts = _stems_present(tensors, prefix, _GATE_UP_NAMES if gated else _UP_NAMES)
    (last,) = _stems_present(tensors, prefix, _DOWN_NAMES)
    for key in tensors:
        if not key.startswith((*firsts, last)):
            raise ValueError(f"{key} is no part of an expert, and cannot be ignored")
    inputs = _parse_parts(tensors, firsts, 1 + gated, stacked, expert=True)
    (down,) = _parse_parts(tensors, [last], 1, stacked, expert=True)
    *stack, n, half_k = inputs[0].codes.shape
    _require_shape(last[:-1], down.codes, (*stack, 2 * half_k, n // 2), "codes that fit the gate")
    return [*inputs, down]


def _parse_parts(
    tensors: Tensors, stems: Sequence[str], count: int, stacked: bool, *, expert: bool
) -> list[Projection]:
    """`count` projections of one shape and with no bias, stored apart or under one stem."""
    layout, parts = _layout(tensors, stems), count // len(stems)
    for stem in stems:
        if stem + "bias" in tensors:
            raise ValueError(f"{stem}bias is a bias, which only NVFP4Linear supports")
    found = [p for s in stems for p in _projections(tensors, s, layout, parts, stacked, expert)]
    shape = found[0].codes.shape
    _require_shape(stems[-1] + layout.codes, found[-1].codes, shape, "the gate's shape")
    return found


def _stems_present(
    tensors: Tensors, prefix: str, namings: Sequence[Sequence[str]]
) -> tuple[str, ...]:
    present = [n for n in namings if any(key.startswith(_stems(prefix, [n])) for key in tensors)]
    if len(present) != 1:
        options = ", or ".join(" and ".join(prefix + name for name in n) for n in namings)
        found = " and ".join(prefix + naming[0] for naming in present) or "none of them"
        raise ValueError(f"the checkpoint must hold {options}, but holds {found}")
    return _stems(prefix, present)


def _layout(tensors: Tensors, stems: Sequence[str]) -> _Layout:
    marks = (_COMPRESSED.codes, _COMPRESSED.weight_factor)
    return _COMPRESSED if any(s + mark in tensors for s in stems for mark in marks) else _MODELOPT


def _require_shape(name: str, t: Tensor, shape: Sequence[int], what: str) -> None:
    if t.shape != tuple(shape):
        raise ValueError(f"{name} must have {what}, {tuple(shape)}, but has {tuple(t.shape)}")


def _projections(
    tensors: Tensors, stem: str, layout: _Layout, parts: int, stacked: bool, expert: bool
) -> list[Projection]:
    """The one projection under `stem`, or the two that are fused there."""
    codes = _get(tensors, stem, layout.codes, torch.uint8)
    scales = _get(tensors, stem, layout.scales, torch.float8_e4m3fn)
    if codes.dim() != 2 + stacked or codes.shape[-2] % parts:
        axes = f"({'E, ' * stacked}{'N' if parts == 1 else '2N'}, K/2)"
        raise ValueError(f"{stem}{layout.codes} must be {axes}, but is {tuple(codes.shape)}")
    shape = *codes.shape[:-1], 2 * codes.shape[-1] // GROUP
    if scales.shape != shape:
        raise ValueError(
            f"{stem}{layout.scales} must be {shape}, one scale for {GROUP} weights as in NVFP4, "
            f"but is {tuple(scales.shape)}"
        )
    _require_usable_scales(stem + layout.scales, scales)

    stack = codes.shape[:-2]
    factors = _factors(tensors, stem, layout.weight_factor, layout, stack, parts)
    input_factors: Sequence[Tensor | None] = [None] * parts
    if stem + layout.input_factor in tensors:
        input_factors = _factors(tensors, stem, layout.input_factor, layout, stack, parts, expert)
    bias = tensors.get(stem + "bias")
    if bias is not None:
        _require_shape(stem + "bias", bias, codes.shape[:-1], "shape (N,)")
        if not bias.is_floating_point() or bias.element_size() == 1:
            raise ValueError(f"{stem}bias must be unquantised, but is {bias.dtype}")

    known = (layout.codes, layout.scales, layout.weight_factor, layout.input_factor, "bias")
    for key in tensors:
        if key.startswith(stem) and key.removeprefix(stem) not in known and not is_unused(key):
            raise ValueError(f"{key} is no part of plain NVFP4, and cannot be ignored")
    pieces = codes.tensor_split(parts, -2), scales.tensor_split(parts, -2), factors, input_factors
    return [Projection(*piece, bias) for piece in zip(*pieces, strict=True)]


def _get(tensors: Tensors, stem: str, name: str, dtype: torch.dtype | None = None) -> Tensor:
    key = stem + name
    if key not in tensors:
        present = sorted(other.removeprefix(stem) for other in tensors if other.startswith(stem))
        raise ValueError(f"the checkpoint lacks {key}; under {stem[:-1]!r} it has {present[:12]}")
    if dtype not in (None, tensors[key].dtype):
        raise ValueError(
            f"{key} must be {dtype} in NVFP4, but is {tensors[key].dtype}: "
            "the layer is unquantised or uses another scheme"
        )
    return tensors[key].detach()


def _require_usable_scales(key: str, scales: Tensor) -> None:
    """Every byte from NaN's up is a NaN or has the sign bit, which Blackwell does not define."""
    stored = scales.view(torch.uint8)
    if stored.is_meta or not stored.numel() or stored.max() < E4M3_NAN:
        return
    places = (stored >= E4M3_NAN).nonzero()
    first = tuple(places[0].tolist())
    raise ValueError(
        f"{key} must hold no NaN and no negative scale, but holds {len(places)}: the first is "
        f"{scales[first].item()} (byte 0x{stored[first].item():02X}), at {first}"
    )


def _factors(
    tensors: Tensors,
    stem: str,
    name: str,
    layout: _Layout,
    stack: Sequence[int],
    parts: int,
    optional: bool = False,
) -> Sequence[Tensor]:
    """An fp32 multiplier of shape `stack` for each part. Parts, and experts, may share one.

    An `optional` one that is unusable becomes 0: calibration never reaches some experts.
    """
    stored, count = _get(tensors, stem, name), stack[0] if stack else 1
    by_expert = not stack or stored.shape[:1] == (count,)
    if not stored.is_floating_point() or not (
        stored.numel() == 1 or (by_expert and stored.numel() in (count, count * parts))
    ):
        raise ValueError(
            f"{stem}{name} must be one float for each projection, "
            f"but is {tuple(stored.shape)} of {stored.dtype}"
        )
    factors = (stored.float().reciprocal() if layout.divides else stored.float()).flatten()
    usable = (factors > 0) & factors.isfinite()
    if optional:
        factors = factors.where(usable, 0.0)
    elif not stored.is_meta and not usable.all():
        value = stored.flatten()[~usable][0].item()
        raise ValueError(f"{stem}{name} must be positive and finite, but holds {value}")
    factors = factors if len(factors) == 1 else factors.view(*stack, -1)
    return factors.expand(*stack, parts).unbind(-1)
