"""What `quantize_input="fp8"` computes, in torch. csrc/core/tokens_fp8.cuh is the same."""

import torch
from torch import Tensor
from torch.nn import functional

from . import arithmetic
from .layout import GROUP, unblock

STAGE_K = 256  # A row's weights are rounded this many at a time.


def _rounded(values: Tensor) -> Tensor:
    return values.clamp(-arithmetic.E4M3_MAX, arithmetic.E4M3_MAX).to(torch.float8_e4m3fn).float()


def round_tokens(x: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 values in fp32, and for each row the factor that makes its largest magnitude 448."""
    values = x.float()
    largest = values.abs().amax(dim=1) if x.shape[1] else values.new_zeros(len(x))
    factors = largest / largest.new_full((), arithmetic.E4M3_MAX)
    factors = factors.clamp(min=arithmetic.LEAST_TOKEN_FACTOR)
    return _rounded(values * factors.reciprocal()[:, None]), factors


def round_weights(codes: Tensor, blocked_scales: Tensor) -> Tensor:
    """Each code times its scale, rounded to E4M3's four significant bits, as (rows, K) in fp32.

    Each stage of a row is rounded under the power of two that puts its largest scale in [32, 64).
    """
    rows, k = codes.shape[0], 2 * codes.shape[1]
    padding, stages = -k % STAGE_K, -(-k // STAGE_K)
    scales = unblock(blocked_scales.flatten(), rows, k // GROUP).float().nan_to_num(nan=0.0)
    scales = functional.pad(scales, (0, padding // GROUP)).view(rows, stages, STAGE_K // GROUP)
    largest = scales.amax(dim=2, keepdim=True).clamp(min=arithmetic.E4M3_MIN)
    multipliers = 64 * largest.frexp().mantissa / largest
    exact = functional.pad(arithmetic.dequantize(codes, blocked_scales), (0, padding))
    rounded = _rounded(exact.view(rows, stages, STAGE_K) * multipliers) / multipliers
    return rounded.flatten(1)[:, :k]
