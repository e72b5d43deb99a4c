"""Which calls that may take FP8 tensor cores do so: those that it makes faster, on Hopper.

The limits are from timings of both paths on an H200, with room for their noise.
"""

import torch

from .. import _build
from . import binaries
from .fp8 import STAGE_K

_LEAST_PRODUCTS = 3.5e9  # To repay the launch that rounds the tokens.
_SHORT_K = 2560  # Below this, writing the output dilutes the gain, so thrice as many are needed.
_LEAST_TOKENS = 100  # With fewer, decoding the weights is the limit, and FP8 has more of that.
_LEAST_ROWS = 2048  # Rounding a token costs as much as its product with a few hundred rows.
_LEAST_EXPERT_TOKENS, _LEAST_EXPERT_ROWS = 64, 512  # The 16-bit experts are easier to beat.


def is_faster(device: torch.device, tokens: float, rows: int, k: int, experts: int = 0) -> bool:
    """For one matrix of rows x K, or for `experts` of them that each get so many tokens."""
    return (
        tokens >= (_LEAST_EXPERT_TOKENS if experts else _LEAST_TOKENS)
        and rows >= (_LEAST_EXPERT_ROWS if experts else _LEAST_ROWS)
        and max(experts, 1) * tokens * rows * k >= _LEAST_PRODUCTS * (3 if k < _SHORT_K else 1)
        and -k % STAGE_K <= k // 8  # The kernel multiplies K in whole stages.
        and _build.target(device) == binaries.FP8_TARGET
    )
