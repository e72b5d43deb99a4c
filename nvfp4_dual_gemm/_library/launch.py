"""Launches one of our binaries on torch's current stream."""

import ctypes
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .. import _build
from . import binaries, entry
from .binaries import Binary, Decision
from .entry import Launch


def gpu_launch(
    binary: Binary,
    device: torch.device,
    config: str = "",
    note: Callable[[Decision], object] = lambda _: None,
    allocator: Callable[..., Callable[[], Tensor]] = entry.allocator,
) -> Launch:
    """Runs one kind of call, and never waits for the GPU. An empty `config` asks for the best.

    `note` is told what was decided at the first call, and `allocator` serves for the workspace.
    """
    library = binaries.load(binary, _build.target(device))
    decided: list[tuple[bytes, Callable[[], Tensor]]] = []

    def decide(call: bytes) -> None:
        decision = Decision(device=device.index)
        with torch.cuda.device(device):
            if message := library.nvfp4_choose(call, config.encode(), decision):
                raise RuntimeError(message.decode())
        note(decision)
        # Once a workspace is freed, torch reuses it only behind the call.
        decided.append(
            (bytes(decision), allocator((decision.workspace_bytes,), torch.uint8, device))
        )

    run = ctypes.c_size_t.from_buffer(library.nvfp4_run).value
    return partial(entry.load().enqueue, run, decided, decide)
