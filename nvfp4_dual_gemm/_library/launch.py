"""Launches one of our binaries on torch's current stream."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _build
from . import binaries, rules
from .binaries import Binary


@functools.cache
def _get_stream() -> Any:
    """From torch's stable C interface. `torch.cuda.current_stream` takes several times as long."""
    return ctypes.CDLL("libtorch_cuda.so").aoti_torch_get_current_cuda_stream


def _check(message: bytes | None) -> None:
    if message:
        raise RuntimeError(message.decode())


class GpuLaunch:
    """Runs one kind of call, and never waits for the GPU. An empty `config` asks for the best."""

    def __init__(self, binary: Binary, device: torch.device, config: str = "") -> None:
        self._library = binaries.load(binary, _build.target(device))
        self._device, self._index, self._config = device, device.index, config.encode()
        self.decision: binaries.Decision | None = None

    def __call__(self, call: bytes, tensors: Sequence[Tensor | None]) -> None:
        if torch.cuda.current_device() != self._index:
            with torch.cuda.device(self._index):
                return self(call, tensors)
        if (decision := self.decision) is None:
            decision = binaries.Decision(device=self._index)
            _check(self._library.nvfp4_choose(call, self._config, decision))
            self.decision = decision
        address = None
        if size := decision.workspace_bytes:  # Once freed, torch reuses it only behind the call.
            workspace = self.workspace(size)
            address = workspace.data_ptr()
        stream = ctypes.c_void_p()
        if _get_stream()(self._index, ctypes.byref(stream)):
            rules.refuse(f"torch could not give the current stream of {self._device}")
        _check(self._library.nvfp4_run(call, decision, address, stream))

    def workspace(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)
