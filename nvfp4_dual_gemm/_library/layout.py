"""The blocked layout of scales: 512-byte blocks that each serve 128 rows by 64 elements of K.

Within a block, the scale of row r and group g (16 elements) stands at [r % 32, r // 32, g].
Blocks are dense, K fastest.
"""

import torch
from torch import Tensor

GROUP = 16  # Elements of K that share a scale.
BLOCK_ROWS = 128
BLOCK_GROUPS = 4
SCALE_DTYPES = (torch.float8_e4m3fn, torch.uint8)


def _block_counts(rows: int, groups: int) -> tuple[int, int]:
    return (rows + BLOCK_ROWS - 1) // BLOCK_ROWS, (groups + BLOCK_GROUPS - 1) // BLOCK_GROUPS


def blocked_size(rows: int, groups: int) -> int:
    """The bytes that hold rows x groups scales, padding included."""
    down, across = _block_counts(rows, groups)
    return down * across * BLOCK_ROWS * BLOCK_GROUPS


def to_blocked(scales: Tensor) -> Tensor:
    """Converts row-major scales (rows, K/16) to a flat, blocked tensor, padded with zeros.

    The result has the dtype of `scales`, which is float8_e4m3fn or uint8.
    """
    if scales.dim() != 2 or scales.dtype not in SCALE_DTYPES:
        raise RuntimeError(
            "nvfp4_dual_gemm: scales must be a (rows, K/16) matrix of float8_e4m3fn or uint8, "
            f"but is {tuple(scales.shape)} of {scales.dtype}"
        )
    return block(scales)


def block(scales: Tensor) -> Tensor:
    """`to_blocked` for each matrix of (..., rows, K/16)."""
    *stack, rows, groups = scales.shape
    down, across = _block_counts(rows, groups)
    padded = scales.new_zeros(*stack, down * BLOCK_ROWS, across * BLOCK_GROUPS, dtype=torch.uint8)
    padded[..., :rows, :groups] = scales.view(torch.uint8)
    blocks = padded.reshape(*stack, down, 4, 32, across, BLOCK_GROUPS).transpose(-4, -2)
    return blocks.flatten(-5).view(scales.dtype)


def unblock(blocked: Tensor, rows: int, groups: int) -> Tensor:
    """The inverse of `block`, as dense float8_e4m3fn."""
    stack, (down, across) = blocked.shape[:-1], _block_counts(rows, groups)
    blocks = blocked.view(torch.uint8).reshape(*stack, down, across, 32, 4, BLOCK_GROUPS)
    padded = blocks.transpose(-4, -2).reshape(*stack, down * BLOCK_ROWS, across * BLOCK_GROUPS)
    return padded[..., :rows, :groups].contiguous().view(torch.float8_e4m3fn)
