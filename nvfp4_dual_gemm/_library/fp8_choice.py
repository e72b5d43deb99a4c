"""Which calls that may take FP8 tensor cores do so: those that it makes faster, on Hopper."""

import torch

from .. import _build
from . import binaries


def is_faster(device: torch.device, tokens: float, rows: int, k: int, experts: int = 0) -> bool:
    """For one matrix of rows x K, or for `experts` of them that each get so many tokens."""
    if _build.target(device) != binaries.FP8_TARGET:
        return False
    return tokens >= 128
