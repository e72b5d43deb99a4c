"""Launches one of our binaries on torch's current stream."""

import ctypes
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import _build
from . import binaries, entry
from .binaries import Binary, Decision
from .kernels import Launch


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
    library, enqueue = binaries.load(binary, _build.target(device)), entry.load().enqueue
    run = ctypes.c_size_t.from_buffer(library.nvfp4_run).value
    decided = b""
    new_workspace: Callable[[], Tensor] | None = None

    def decide(call: bytes) -> None:
        nonlocal decided, new_workspace
        decision = Decision(device=device.index)
        with torch.cuda.device(device):
            if message := library.nvfp4_choose(call, config.encode(), decision):
                raise RuntimeError(message.decode())
        if size := decision.workspace_bytes:  # Once freed, torch reuses it only behind the call.
            new_workspace = allocator((size,), torch.uint8, device)
        note(decision)
        decided = bytes(decision)

    def launch(call: bytes, _tensors: Sequence[Tensor | None]) -> None:
        if not decided:
            decide(call)
        enqueue(run, call, decided, new_workspace() if new_workspace else None)

    return launch
