"""Many 16-bit tokens on a GPU whose best tensor cores only cuBLAS reaches.

A slab of the weights is decoded into scratch, exactly. cuBLAS multiplies it into fp32 sums, and the
kernels' own epilogue then rounds those once. Nothing waits for the GPU, so a graph can hold it all.
"""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _build, _jit
from .binaries import PRODUCTS, SLABS, Binary
from .entry import Launch

SCRATCH_BYTES = 128 << 20  # For the decoded weights, and again for the sums.
_GRAIN = 128  # A slab starts at a block of scales.
_SLAB_START = struct.Struct("2P4i")  # Of SlabCall in csrc/host/calls.h.

# By compute capability. Only 9.0's was measured. Other GPUs have slower tensor cores for each SM,
# which the tall kernel should keep busy.
_LEAST_TOKENS = {(8, 0): 2048, (9, 0): 256, (10, 0): 128, (10, 3): 128}


def least_tokens(binary: Binary, device: torch.device) -> int | None:
    """From how many tokens on that binary's calls go by slabs, if ever."""
    if binary.operation not in PRODUCTS or binary.tokens not in SLABS:
        return None
    if _jit.arch(_build.target(device)) == 90:
        return None
    return _LEAST_TOKENS.get(torch.cuda.get_device_capability(device))


def by_slabs(step: Launch, scratch_bytes: int, call: bytes, tensors: Sequence[Any]) -> None:
    """A Launch for a product, once it has the first two. `step` is one for the slabs' binary."""
    *inputs, out = tensors
    a, sides = inputs[0].detach(), 1 if inputs[2] is None else 2
    (m, k), n = a.shape, out.shape[1]
    # However short K is, a slab is narrow enough for the sums of 512 tokens to fit.
    width = _even_share(n, scratch_bytes // (sides * max(2 * k, 4 * 512)))
    height = _even_share(m, scratch_bytes // (4 * sides * width))
    all_weights = a.new_empty((sides * width, k))
    all_sums = a.new_empty(height * sides * width, dtype=torch.float32)

    def run(sums: Tensor | None, to: Tensor, *sizes: int) -> None:
        start = _SLAB_START.pack(0 if sums is None else sums.data_ptr(), to.data_ptr(), *sizes)
        step(start + call, (*inputs, sums, to))

    for left in range(0, n, width):
        columns = min(width, n - left)
        weights = all_weights[: sides * columns]
        run(None, weights, left, columns, 0, sides)
        for top in range(0, m, height):
            rows = min(height, m - top)
            sums = all_sums[: rows * sides * columns].view(rows, -1)
            _multiply(a[top : top + rows], weights.T, sums)
            run(sums, out[top : top + rows, left : left + columns], left, columns, rows, sides)


def _even_share(size: int, most: int) -> int:
    """Cuts `size` into as few parts as `most` allows, each of whole grains but the last."""
    grains = -(-size // _GRAIN)
    parts = -(-grains // max(most // _GRAIN, 1))
    return min(-(-grains // parts) * _GRAIN, size)


def _multiply(a: Tensor, b: Tensor, sums: Tensor) -> None:
    if a.is_cuda:
        torch.mm(a, b, out_dtype=torch.float32, out=sums)
    else:  # For the emulator.
        torch.mm(a.float(), b.float(), out=sums)


def _cublas_would_refuse(a: Tensor) -> bool:
    """Under these settings of torch's, it may."""
    in_fp16 = a.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    return in_fp16 or torch.are_deterministic_algorithms_enabled()


def or_by_slabs(
    direct: Launch,
    launcher: Callable[[Binary, torch.device], Launch],
    binary: Binary,
    device: torch.device,
) -> Launch:
    """`direct`, except for the calls that slabs make faster."""
    if (least := least_tokens(binary, device)) is None:
        return direct
    with torch.cuda.device(device):
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_blas_handle()  # cuBLAS cannot start during a later capture.
    step = functools.cache(lambda: launcher(SLABS[binary.tokens], device))

    def launch(call: bytes, tensors: Sequence[Any]) -> None:
        if tensors[0].shape[0] < least or _cublas_would_refuse(tensors[0]):
            return direct(call, tensors)
        by_slabs(step(), SCRATCH_BYTES, call, tensors)

    return launch
