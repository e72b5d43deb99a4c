"""The operators of registry.py on CPU tensors, in any memory layout."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import arithmetic, fp8, rules
from .layout import to_blocked


def _factor(t: Tensor | None, value: float = 1.0) -> Tensor:
    """One for the whole product, or one for each column."""
    factor = torch.tensor(value, dtype=torch.float32, device="cpu")
    return factor if t is None else factor * t.squeeze()


def _products(
    a: Tensor,
    sfa: Tensor | None,
    row_factors: Tensor | None,
    in_fp8: bool,
    *weights: tuple[Tensor, Tensor, Tensor],
) -> list[Tensor]:
    """Of `a` with each of `weights`, which has codes, scales and a factor."""
    if in_fp8:
        values, row_factors = fp8.round_tokens(a)
    else:
        values = a.float() if sfa is None else arithmetic.dequantize(a, sfa)
    decode = fp8.round_weights if in_fp8 else arithmetic.dequantize
    return [
        arithmetic.product(values, decode(codes, scales), factor, row_factors)
        for codes, scales, factor in weights
    ]


def _deliver(result: Tensor, out_dtype: torch.dtype, out: Tensor | None) -> Tensor:
    return result.to(out_dtype) if out is None else out.copy_(result)


def gated_gemm(
    a: Tensor,
    b1: Tensor,
    b2: Tensor,
    sfa: Tensor | None,
    sfb1: Tensor,
    sfb2: Tensor,
    alpha1: Tensor | None,
    alpha2: Tensor | None,
    value1: float,
    value2: float,
    row_factors: Tensor | None,
    activation: str,
    limit: float | None,
    out_dtype: torch.dtype,
    out: Tensor | None = None,
    in_fp8: bool = False,
) -> Tensor:
    weights = {"1": (b1, sfb1, alpha1), "2": (b2, sfb2, alpha2)}
    rules.checked_product(a, sfa, weights, row_factors, None, out_dtype, out)
    rules.require_gate(activation, limit)
    if in_fp8:
        rules.require_fp8_tokens(a, out_dtype)
    both = (b1, sfb1, _factor(alpha1, value1)), (b2, sfb2, _factor(alpha2, value2))
    gate, up = _products(a, sfa, row_factors, in_fp8, *both)
    return _deliver(arithmetic.gated(gate, up, activation, limit), out_dtype, out)


def gemm(
    a: Tensor,
    b: Tensor,
    sfa: Tensor | None,
    sfb: Tensor,
    alpha: Tensor | None,
    value: float,
    row_factors: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    out: Tensor | None = None,
    in_fp8: bool = False,
) -> Tensor:
    rules.checked_product(a, sfa, {"": (b, sfb, alpha)}, row_factors, bias, out_dtype, out)
    if in_fp8:
        rules.require_fp8_tokens(a, out_dtype)
    (result,) = _products(a, sfa, row_factors, in_fp8, (b, sfb, _factor(alpha, value)))
    return _deliver(result if bias is None else result + bias, out_dtype, out)


def experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate: Tensor | None,
    gate_scales: Tensor | None,
    gate_factors: Tensor | None,
    up: Tensor,
    up_scales: Tensor,
    up_factors: Tensor,
    down: Tensor,
    down_scales: Tensor,
    down_factors: Tensor,
    first_expert: int,
    activation: str,
    limit: float | None,
    all_experts: int = 0,
    in_fp8: bool = False,
    inputs: Mapping[str, Any] | None = None,
) -> Tensor:
    stacks = gate, gate_scales, gate_factors, up, up_scales, up_factors
    projections = rules.checked_experts(
        x,
        expert_ids,
        weights,
        (*stacks, down, down_scales, down_factors),
        first_expert,
        activation,
        limit,
        all_experts,
    )
    if inputs is not None:
        rules.require_expert_inputs(inputs, gate, up)

    def project(name: str, expert: int, rows: Tensor) -> Tensor:
        codes, scales, factor = (t[expert] for t in projections[name])
        if inputs is None:
            return _products(rows, None, None, in_fp8, (codes, scales, factor))[0]
        sharing = ("down_input", "down_input") if name == "down" else ("gate_input", "up_input")
        fixed = (None if inputs[each] is None else inputs[each][expert] for each in sharing)
        return _products(*quantize_tokens(rows, *fixed), False, (codes, scales, factor))[0]

    local_ids = expert_ids.long() - first_expert
    total = torch.zeros(x.shape, dtype=torch.float32, device="cpu")
    for expert in local_ids[(local_ids >= 0) & (local_ids < len(up))].unique().tolist():
        tokens, slots = (local_ids == expert).nonzero().unbind(1)
        hidden = project("up", expert, x[tokens])
        if gate is None:
            hidden = arithmetic.squared_relu(hidden)
        else:
            hidden = arithmetic.gated(project("gate", expert, x[tokens]), hidden, activation, limit)
        hidden = hidden.to(x.dtype)
        products = project("down", expert, hidden)
        products = products.to(x.dtype).float() if in_fp8 else products
        total.index_add_(0, tokens, weights[tokens, slots, None] * products)
    return total.to(x.dtype)


# A CPU has no speed to gain, so these round at every size.
fp8_gated_gemm = partial(gated_gemm, in_fp8=True)
fp8_gemm = partial(gemm, in_fp8=True)
fp8_experts = partial(experts, in_fp8=True)


def quantized_gated_gemm(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    *others, next_factor = arguments
    rules.require_next_input(others[0], others[1], next_factor)
    return quantize_tokens(gated_gemm(*others), next_factor, None)


def quantized_experts(*arguments: Any) -> Tensor:
    *others, gate, up, down = arguments
    inputs = {"gate_input": gate, "up_input": up, "down_input": down}
    return partial(experts, inputs=inputs)(*others)


def quantize(x: Tensor, global_scale: Tensor | None, value: float) -> tuple[Tensor, Tensor]:
    rules.require_tokens(x)
    rules.require_factor("global_scale", global_scale)
    codes, scales = arithmetic.quantize(x.contiguous(), _factor(global_scale, value))
    return codes, to_blocked(scales).view(torch.float8_e4m3fn)


def quantize_tokens(
    x: Tensor, fixed1: Tensor | None, fixed2: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    rules.require_tokens(x)
    fixed = torch.zeros((), dtype=torch.float32, device="cpu")
    for name, factor in (("fixed1", fixed1), ("fixed2", fixed2)):
        rules.require_factor(name, factor)
        if factor is not None:
            fixed = fixed.fmax(_factor(factor))
    factors = arithmetic.token_factors(x, fixed)
    codes, scales = arithmetic.quantize(x.contiguous(), factors, arithmetic.E4M3_MIN)
    return codes, to_blocked(scales).view(torch.float8_e4m3fn), factors
