"""Refuses a shape that this machine cannot hold, before any time is spent on it."""

import os
import resource
from pathlib import Path

import torch

from nvfp4_dual_gemm._bench.shapes import Shape

_REFERENCE_ROWS = 4096  # It takes this many rows of A at once.


def require_room(shape: Shape, *, checked: bool, on_gpu: bool = False) -> None:
    """`checked` says that the reference is to be computed and compared too."""
    m, n, k, l = (max(size, 1) for size in shape)
    needed = l * ((m + 2 * n) * k * 3 // 2 + 4 * m * n)  # With the temporaries that draw them.
    if checked:
        rows = min(m, _REFERENCE_ROWS)
        in_float64 = 10 * (2 * n + rows) * k + 24 * rows * n
        needed += max(in_float64, 20 * l * m * n)
    room = torch.cuda.mem_get_info()[0] if on_gpu else _host_room()
    if needed > room:
        raise RuntimeError(
            f"the shape {shape} needs about {needed >> 20:,} MiB of memory, but "
            f"{'the GPU' if on_gpu else 'this process'} has {room >> 20:,} MiB"
        )


def _host_room() -> int:
    page = os.sysconf("SC_PAGE_SIZE")
    limits = [os.sysconf("SC_PHYS_PAGES") * page]
    if (addresses := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(addresses - int(Path("/proc/self/statm").read_text().split()[0]) * page)
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (limit := container.read_text().strip()).isdigit():
        limits.append(int(limit))
    return min(limits)
