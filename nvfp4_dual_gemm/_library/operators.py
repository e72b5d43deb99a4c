"""The functions through which users call the operators of registry.py."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import arithmetic, gradients, registry, rules
from .layout import GROUP

Factor = Tensor | float | None


def _split(name: str, factor: Factor, beside: Tensor) -> tuple[Tensor | None, float]:
    """A factor as the operators take it: an optional fp32 tensor, times a number."""
    if factor is None:
        return None, 1.0
    if isinstance(factor, Tensor):
        widen = factor.dtype != torch.float32 and factor.is_floating_point()
        return factor.float() if widen else factor, 1.0
    if not isinstance(factor, (int, float)):  # torch 2.9 cannot compile a union of types.
        raise TypeError(f"nvfp4_dual_gemm: {name} must be a tensor or a float, but is {factor!r}")
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import has_static_value  # Slow to import.

        if not has_static_value(factor):  # As a number, each value would compile a new graph.
            return torch.ones((), dtype=torch.float32, device=beside.device) * factor, 1.0
    return None, factor


def _output_dtype(a: Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    return out_dtype or (torch.bfloat16 if a.dtype == torch.bfloat16 else torch.float16)


def _product(
    making: registry.Function,
    filling: registry.Function,
    arguments: Sequence[object],
    out: Tensor | None,
) -> Tensor:
    if out is None:
        return making(*arguments)
    if not gradients.are_wanted(with_out := (*arguments, out)):
        filling(*with_out)
        return out
    # Autograd cannot follow an operator that fills a tensor, so it is shown the other.
    result = making(*arguments)
    rules.require_output_like("out", out, result.dtype, "(M, N)", *result.shape)
    if out.device != result.device:
        rules.refuse(f"out must be on a's device, {result.device}, but is on {out.device}")
    return out.copy_(result)


def dual_gemm(
    a: Tensor,
    b1: Tensor,
    b2: Tensor,
    sfa: Tensor | None,
    sfb1: Tensor,
    sfb2: Tensor,
    *,
    alpha1: Factor = None,
    alpha2: Factor = None,
    activation: str = "silu",
    limit: float | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns activation(alpha1 * A @ B1.T) * (alpha2 * A @ B2.T), summed in fp32, as (M, N).

    Args:
        a: (M, K/2) packed E2M1 codes, as float4_e2m1fn_x2 or uint8. Or, with `sfa=None`, (M, K) in
            fp16 or bf16, which is not rounded. K is a multiple of 64.
        b1, b2: (N, K/2) packed codes: the gate and the up weights. N is a multiple of 8.
        sfa, sfb1, sfb2: their E4M3 scales, blocked as `to_blocked` and `quantize` return them.
        alpha1, alpha2: floats, or tensors of one float on the operands' device. None is 1.
        activation: "silu" or "gelu_tanh".
        limit: first clamps the gate's product from above, and up's on both sides.
        out_dtype: float16 or bfloat16. None is a 16-bit a's dtype, and otherwise float16.
        out: a contiguous (M, N) tensor of `out_dtype`, to fill and return.
    """
    tensor1, value1 = _split("alpha1", alpha1, a)
    tensor2, value2 = _split("alpha2", alpha2, a)
    operands = a, b1, b2, sfa, sfb1, sfb2, tensor1, tensor2, value1, value2
    arguments = *operands, None, activation, limit, _output_dtype(a, out_dtype)
    return _product(registry.gated_gemm, registry.gated_gemm_out, arguments, out)


def gemm(
    a: Tensor,
    b: Tensor,
    sfa: Tensor | None,
    sfb: Tensor,
    *,
    alpha: Factor = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns alpha * A @ B.T + bias, summed in fp32, as (M, N).

    `bias` is (N,) of `out_dtype`. `alpha` may also be (N,), with a factor for each column. The
    other arguments are as for `dual_gemm`.
    """
    factor = _split("alpha", alpha, a)
    arguments = a, b, sfa, sfb, *factor, None, bias, _output_dtype(a, out_dtype)
    return _product(registry.gemm, registry.gemm_out, arguments, out)


def _split_global_scale(global_scale: Factor, beside: Tensor) -> tuple[Tensor | None, float]:
    if global_scale is None:
        return None, 1.0
    tensor, value = _split("global_scale", global_scale, beside)
    if not 0 < value < math.inf:
        rules.refuse(f"global_scale must be positive and finite, but is {value}")
    return tensor, value


def quantize(x: Tensor, global_scale: Factor = None) -> tuple[Tensor, Tensor]:
    """Returns (codes, scales), such that x is close to code * scale * global_scale.

    Args:
        x: (rows, K) in fp16 or bf16. K is a multiple of 16.
        global_scale: a positive float, or a tensor of one on x's device. None is 1.
            `x.abs().max().float() / (6 * 448)` uses the whole range of the scales.

    Returns:
        (rows, K/2) packed codes as uint8, and flat, blocked scales as float8_e4m3fn.
    """
    tensor, value = _split_global_scale(global_scale, x)
    return registry.quantize(x, tensor, value)


def dequantize(
    codes: Tensor,
    scales: Tensor,
    global_scale: Factor = None,
    *,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Returns code * scale * global_scale as (rows, K), from what `quantize` returns and takes."""
    tensor, value = _split_global_scale(global_scale, codes)
    for name, t in (("codes", codes), ("scales", scales), ("global_scale", tensor)):
        if t is not None:
            rules.require_dense(name, t)
            if t.device != codes.device:
                rules.refuse(f"{name} must be on codes' device, {codes.device}, not {t.device}")
    rules.require_dtype("codes", codes, *rules.CODE_DTYPES)
    rules.require_rank("codes", codes, 2, "(rows, K/2)")
    k = rules.checked_size("codes", "K", 2 * codes.shape[1], GROUP)
    rules.require_blocked("scales", scales, codes.shape[0], k)
    rules.require_factor("global_scale", tensor)
    if not dtype.is_floating_point or dtype.itemsize < 2:
        rules.refuse(f"dtype must be a float of 16 bits or more, but is {dtype}")
    values = arithmetic.dequantize(codes, scales).to(torch.promote_types(dtype, torch.float32))
    if gradients.are_wanted((scales,)):  # Their bytes have lost the way back to `quantize`.
        values = values - scales.float().flatten()[:0].sum()
    return values.mul_(value if tensor is None else tensor.reshape(())).to(dtype)
