"""Holds an operator's arguments to the rules, and makes a call of csrc/host/calls.h of them.

What is decided here rests on shapes, strides, dtypes, devices and alignment, and on no address or
value. So it holds for every call that is alike in those.
"""

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_float, c_int, c_int64
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from . import memory_rules, rules
from .binaries import FORMATS, FP8, QUANTIZE, QUANTIZED_EXPERTS, QUANTIZED_GATED_GEMM, Binary
from .layout import GROUP, blocked_size

Tensors = Mapping[str, Any]  # Each is a tensor, or None where the operator allows that.

# Whether a call that may take FP8 does. See fp8_choice.py. None for a call that may not.
Fp8Choice = Callable[..., bool] | None

# The start of each struct: the addresses of these tensors, and then any values.
PRODUCT_TENSORS = (
    *("a", "b1", "b2", "sfa", "sfb1", "sfb2"),
    *("alpha1", "alpha2", "row_factors", "bias", "out"),
)
EXPERTS_TENSORS = (
    *("x", "expert_ids", "weights"),
    *(name + part for name in ("gate", "up", "down") for part in ("", "_scales", "_factors")),
    "out",
)
QUANTIZE_TENSORS = ("x", "factor1", "factor2", "out_codes", "out_scales", "out_factors")

# Two structs have four and three more addresses, before one of those above.
NEXT_TENSORS = ("next_factor", "out_codes", "out_scales", "out_factors")
INPUT_TENSORS = ("gate_input", "up_input", "down_input")

# By the binary's operation.
TENSORS: dict[str, Sequence[str]] = {
    "gemm": PRODUCT_TENSORS,
    "gated_gemm": PRODUCT_TENSORS,
    "experts": EXPERTS_TENSORS,
    "ungated_experts": EXPERTS_TENSORS,
    "quantize": QUANTIZE_TENSORS,
    "slabs": (*PRODUCT_TENSORS[:-1], "sums", "out"),
    "quantized_gated_gemm": (*NEXT_TENSORS, *PRODUCT_TENSORS),
    "quantized_experts": (*INPUT_TENSORS, *EXPERTS_TENSORS),
    "quantized_ungated_experts": (*INPUT_TENSORS, *EXPERTS_TENSORS),
}
TENSORS |= {binary.operation: TENSORS[operation] for operation, binary in FP8.items()}

_FLOAT_TYPES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}
_ACTIVATIONS = {"silu": 0, "gelu_tanh": 1, "relu2": 0}  # The last has binaries of its own.


def spoil_outputs(binary: Binary, tensors: Sequence[torch.Tensor | None]) -> list[str]:
    """Fills a call's outputs with what is NaN in any of our types, and names them."""
    named = zip(TENSORS[binary.operation], tensors, strict=False)
    outputs = {name: t for name, t in named if name.startswith("out") and t is not None}
    for output in outputs.values():
        output.view(torch.uint8).fill_(0xFF)
    return list(outputs)


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class _ProductEnd(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "a_stride b1_stride b2_stride"),
        *_fields(c_int, "m n k output_type activation"),
        ("limit", c_float),
        ("alpha_by_column", c_int),
    )


class _ExpertsEnd(ctypes.Structure):
    _fields_ = (
        ("x_stride", c_int64),
        *_fields(c_int64 * 2, "gate_strides up_strides down_strides"),
        *_fields(c_int, "tokens top k n first_expert experts all_experts"),
        *_fields(c_int, "ids_are_int64 x_type weight_type activation"),
        ("limit", c_float),
    )


class _QuantizeEnd(ctypes.Structure):
    _fields_ = (("x_stride", c_int64), *_fields(c_int, "rows k x_type"))


@dataclass(frozen=True)
class Call:
    binary: Binary
    end: bytes | None  # Of the struct. None if a size is zero, so that no kernel is needed.
    outputs: tuple[tuple[tuple[int, ...], torch.dtype], ...]  # The shape and dtype of each.
    spans: Mapping[str, int] = field(default_factory=dict)  # The bytes that each input covers.


def product(
    tensors: Tensors,
    out_dtype: torch.dtype,
    activation: str | None = None,
    limit: float | None = None,
    takes_fp8: Fp8Choice = None,
) -> Call | None:
    """None if `a` must be copied first. With no activation, there is no gate."""
    a, sfa, out = tensors["a"], tensors["sfa"], tensors.get("out")
    weights = {
        suffix: (tensors[f"b{suffix}"], tensors[f"sfb{suffix}"], tensors[f"alpha{suffix}"])
        for suffix in (("1", "2") if activation is not None else ("",))
    }
    m, n, k = rules.checked_product(
        a, sfa, weights, tensors["row_factors"], tensors.get("bias"), out_dtype, out
    )
    if activation is not None:
        rules.require_gate(activation, limit)
    if takes_fp8:
        rules.require_fp8_tokens(a, out_dtype)
    if sfa is None and not memory_rules.has_readable_rows(a):
        return None

    codes = "a", *(f"b{suffix}" for suffix in weights)
    strides = [memory_rules.checked_strides(name, tensors[name])[0] for name in codes]
    present = {name: t for name, t in tensors.items() if t is not None}
    for name, t in present.items():
        if name.startswith("sf") or name == "out":
            memory_rules.require_aligned(name, t)
        if name not in codes:
            memory_rules.require_contiguous(name, t)

    end = _ProductEnd(*strides, m=m, n=n, k=k, output_type=_FLOAT_TYPES[out_dtype])
    end.activation, end.limit = _ACTIVATIONS[activation or "silu"], limit or math.inf
    end.alpha_by_column = rules.is_by_column(tensors.get("alpha"), n)
    spans = {name: memory_rules.span_bytes(t) for name, t in present.items() if name != "out"}
    binary = Binary("gemm" if activation is None else "gated_gemm", FORMATS[a.dtype])
    if takes_fp8 and m * n * k and takes_fp8(a.device, m, len(weights) * n, k):
        binary = FP8[binary.operation]
    return Call(binary, bytes(end) if m * n * k else None, (((m, n), out_dtype),), spans)


def experts(
    tensors: Tensors,
    first_expert: int,
    activation: str,
    limit: float | None,
    all_experts: int = 0,
    takes_fp8: Fp8Choice = None,
) -> Call | None:
    """None if `x` or its routing must be copied first."""
    x, ids, weights, *stacks = tensors.values()
    projections = rules.checked_experts(
        x, ids, weights, stacks, first_expert, activation, limit, all_experts
    )
    if not (memory_rules.has_readable_rows(x) and ids.is_contiguous() and weights.is_contiguous()):
        return None

    (tokens, k), top, (count, n, _) = x.shape, ids.shape[1], tensors["up"].shape
    end = _ExpertsEnd(memory_rules.checked_strides("x", x)[0], tokens=tokens, top=top, k=k, n=n)
    for name, (codes, scales, factors) in projections.items():
        setattr(end, f"{name}_strides", memory_rules.checked_strides(name, codes))
        memory_rules.require_aligned(f"{name}_scales", scales)
        memory_rules.require_contiguous(f"{name}_scales", scales)
        memory_rules.require_contiguous(f"{name}_factors", factors)
    end.first_expert, end.experts, end.all_experts = first_expert, count, max(all_experts, count)
    end.ids_are_int64, end.weight_type = ids.dtype == torch.int64, _FLOAT_TYPES[weights.dtype]
    end.x_type = _FLOAT_TYPES[x.dtype]
    end.activation, end.limit = _ACTIVATIONS[activation], limit or math.inf
    binary = Binary("experts" if "gate" in projections else "ungated_experts", FORMATS[x.dtype])
    is_empty = 0 in (tokens, top, count, k, n)
    if takes_fp8 and not is_empty:
        rows = (len(projections) - 1) * n
        if takes_fp8(x.device, tokens * top / end.all_experts, rows, k, count):
            binary = FP8[binary.operation]
    return Call(binary, None if is_empty else bytes(end), (((tokens, k), x.dtype),))


def quantized_product(
    tensors: Tensors,
    out_dtype: torch.dtype,
    activation: str,
    limit: float | None,
    has_binary: Callable[[Binary, torch.device], bool],
) -> Call | None:
    """None if it takes two calls, since no one kernel does it on that device or at that size."""
    rules.require_next_input(tensors["a"], tensors["b1"], tensors["next_factor"])
    call = product(tensors, out_dtype, activation, limit)
    if not (call and call.end and has_binary(QUANTIZED_GATED_GEMM, tensors["a"].device)):
        return None
    return Call(QUANTIZED_GATED_GEMM, call.end, _quantized(*call.outputs[0][0]))


def quantized_experts(
    tensors: Tensors, first_expert: int, activation: str, limit: float | None, all_experts: int
) -> Call | None:
    """None if `x` or its routing must be copied first."""
    plain = {name: tensors[name] for name in EXPERTS_TENSORS[:-1]}
    call = experts(plain, first_expert, activation, limit, all_experts)
    inputs = {name: tensors[name] for name in INPUT_TENSORS}
    rules.require_expert_inputs(inputs, tensors["gate"], tensors["up"])
    for name, factors in inputs.items():
        if factors is not None:
            memory_rules.require_contiguous(name, factors)
    return call and replace(call, binary=QUANTIZED_EXPERTS[call.binary.operation])


def quantize(tensors: Tensors, by_token: bool) -> Call | None:
    """None if `x` must be copied first."""
    (_, x), *factors = tensors.items()
    rules.require_tokens(x)
    for name, factor in factors:
        rules.require_factor(name, factor)
    if not memory_rules.has_readable_rows(x):
        return None
    rows, k = x.shape
    end = _QuantizeEnd(memory_rules.checked_strides("x", x)[0], rows, k, _FLOAT_TYPES[x.dtype])
    return Call(QUANTIZE, bytes(end) if rows else None, _quantized(rows, k)[: 2 + by_token])


def _quantized(rows: int, k: int) -> tuple[tuple[tuple[int, ...], torch.dtype], ...]:
    return (
        ((rows, k // 2), torch.uint8),
        ((blocked_size(rows, k // GROUP),), torch.float8_e4m3fn),
        ((rows,), torch.float32),
    )
