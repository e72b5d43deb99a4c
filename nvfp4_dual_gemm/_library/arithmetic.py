"""The library's arithmetic in plain torch: what CPU tensors run, and what the kernels must equal.

Constants that divide are tensors. Given a Python number, torch's CUDA division multiplies by its
reciprocal, which rounds differently.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from .layout import GROUP, unblock

E2M1_MAX = 6.0
E4M3_MIN = 2.0**-9
E4M3_MIN_NORMAL = 2.0**-6
E4M3_MAX = 448.0
E4M3_NAN = 0x7F
LEAST_AMAX = 2.0**-64  # Keeps the global scale of an all-zero tensor positive.
LEAST_TOKEN_FACTOR = 2.0**-110  # Keeps 1 / factor / scale finite.


def dequantize(codes: Tensor, blocked_scales: Tensor) -> Tensor:
    """Each code times its scale, as (rows, K) in fp32. The products are exact."""
    rows, k = codes.shape[0], 2 * codes.shape[1]
    code = torch.arange(8, dtype=torch.float32, device=codes.device)
    magnitudes = (code / 2).maximum(code - 2).maximum(2 * code - 8)  # 0, 0.5, 1, 1.5, 2, 3, 4, 6
    values = torch.cat([magnitudes, -magnitudes])
    pairs = torch.stack([values.repeat(16), values[:, None].expand(16, 16).flatten()], dim=1)
    groups = functional.embedding(codes.view(torch.uint8).int(), pairs)
    scales = unblock(blocked_scales.flatten(), rows, k // GROUP).float()
    return groups.view(rows, k // GROUP, GROUP).mul_(scales.unsqueeze(-1)).view(rows, k)


def encode(values: Tensor) -> Tensor:
    """The nearest E2M1 code to each fp32 value, ties to even, saturating at 6.

    Code as a function of magnitude is concave, in three straight pieces, so it is the least of
    three lines. Their offsets are even, and so leave each tie where it was.
    """
    size = values.abs().clamp(max=E2M1_MAX)
    code = (2 * size).round().minimum(size.round() + 2).minimum((size / 2).round() + 4)
    return code.to(torch.uint8) | values.signbit().to(torch.uint8) << 3


def quantize(
    x: Tensor, global_scale: Tensor, least_scale: float = E4M3_MIN_NORMAL
) -> tuple[Tensor, Tensor]:
    """Packed codes and row-major scales, both as uint8. The order of operations is torchao's.

    `global_scale` has one element, or one for each row.
    """
    rows, k = x.shape
    groups = x.float().reshape(rows, k // GROUP, GROUP)
    global_scale = global_scale.reshape(global_scale.numel(), 1)
    wanted = groups.abs().amax(dim=-1) / groups.new_full((), E2M1_MAX) / global_scale
    scales = wanted.clamp(least_scale, E4M3_MAX).to(torch.float8_e4m3fn)
    multiplier = global_scale.reciprocal() / scales.float()

    # False for a group that holds a NaN, and wherever the global scale is unusable.
    usable = (multiplier > 0) & multiplier.isfinite()
    codes = encode((groups * multiplier.unsqueeze(-1)).where(usable.unsqueeze(-1), 0.0))
    packed = codes[..., 0::2] | codes[..., 1::2] << 4
    return packed.reshape(rows, k // 2), scales.view(torch.uint8).where(usable, E4M3_NAN)


def _finite_amax(x: Tensor) -> Tensor:
    """The largest finite magnitude along the last axis, or 0 if there is none."""
    sizes = x.abs().nan_to_num(nan=0.0, posinf=0.0)
    return (sizes.amax(dim=-1) if x.shape[-1] else sizes.sum(dim=-1)).float()


def dynamic_scale(x: Tensor) -> Tensor:
    """The global scale that maps the largest finite magnitude in x to the largest NVFP4 value."""
    amax = _finite_amax(x.flatten())
    return amax.clamp(min=LEAST_AMAX) / amax.new_full((), E2M1_MAX * E4M3_MAX)


def token_factors(x: Tensor, fixed: Tensor) -> Tensor:
    """A global scale for each row: `fixed` if that is positive, or else the row's own."""
    amax = _finite_amax(x)
    own = amax / amax.new_full((), E2M1_MAX * E4M3_MAX)
    return torch.where(fixed > 0, fixed, own).clamp(min=LEAST_TOKEN_FACTOR)


def product(a: Tensor, b: Tensor, alpha: Tensor, row_factors: Tensor | None = None) -> Tensor:
    """a @ b.T of dequantised operands in fp32, times each factor in the kernels' order."""
    with torch.autocast(a.device.type, enabled=False):
        sums = a @ b.T
    return (sums if row_factors is None else sums * row_factors[:, None]) * alpha


def squared_relu(x: Tensor) -> Tensor:
    return x.relu().square()


def gated(gate: Tensor, up: Tensor, activation: str, limit: float | None) -> Tensor:
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "silu":
        return functional.silu(gate) * up
    # tanh GELU, in a form that keeps its negative tail: (1 + tanh(y)) / 2 = sigmoid(2 * y).
    return gate * torch.sigmoid(math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3)) * up
