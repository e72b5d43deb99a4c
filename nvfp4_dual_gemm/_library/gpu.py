"""Launches our binaries on torch's current stream, and gets them ready beforehand."""

import ctypes
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _build, _jit
from . import binaries, rules
from .binaries import Binary
from .kernels import Kernels

_KERNELS = {80: "portable kernel", 90: "Hopper and portable kernels"}
_KERNELS[100] = "Blackwell and portable kernels"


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
        self._decision: binaries.Decision | None = None

    def __call__(self, call: bytes, tensors: Sequence[Tensor | None]) -> None:
        if torch.cuda.current_device() != self._index:
            with torch.cuda.device(self._index):
                return self(call, tensors)
        if (decision := self._decision) is None:
            decision = binaries.Decision(device=self._index)
            _check(self._library.nvfp4_choose(call, self._config, decision))
            self._decision = decision
        address = None
        if size := decision.workspace_bytes:  # Once freed, torch reuses it only behind the call.
            workspace = torch.empty(size, dtype=torch.uint8, device=self._device)
            address = workspace.data_ptr()
        stream = ctypes.c_void_p()
        if _get_stream()(self._index, ctypes.byref(stream)):
            rules.refuse(f"torch could not give the current stream of {self._device}")
        _check(self._library.nvfp4_run(call, decision, address, stream))


KERNELS = Kernels("cuda", GpuLaunch)


def prepare(
    device: torch.device | str | int = "cuda",
    dtype: torch.dtype = torch.bfloat16,
    *,
    operations: Iterable[str] = binaries.OPERATIONS,
    quantize_input: bool = False,
) -> str:
    """Loads the kernels for `device` now, so that no later call waits for them, and names them.

    Those that neither the wheel nor the cache has are built, in parallel. Any number of processes
    may do this at once, and each binary is built by one of them.

    Args:
        dtype: that of the layers' inputs, float16 or bfloat16.
        operations: some of "gemm" (NVFP4Linear), "gated_gemm" (NVFP4SwiGLU), "experts" and
            "ungated_experts".
        quantize_input: whether any layer rounds its input to NVFP4.
    """
    device, operations = torch.device(device), set(operations)
    if dtype not in rules.HALF_DTYPES:
        raise ValueError(f"dtype must be torch.bfloat16 or torch.float16, but is {dtype}")
    if unknown := operations.difference(binaries.OPERATIONS):
        known = ", ".join(binaries.OPERATIONS)
        raise ValueError(f"operations must be some of {known}, but has {min(unknown)!r}")
    if device.type == "cpu":
        return "plain torch"
    if device.type != "cuda":
        raise ValueError(f"device must be a CPU or a CUDA device, but is {device}")

    wanted = [Binary(operation, binaries.FORMATS[dtype]) for operation in operations]
    if quantize_input:
        wanted += [Binary(each, "Nvfp4") for each in binaries.PRODUCTS if each in operations]
        wanted += [binaries.QUANTIZE]
    target = _build.target(device)
    for binary, _, _ in binaries.build_together((binary, target) for binary in wanted):
        binaries.load(binary, target)
    return f"the {_KERNELS[_jit.arch(target)]}, built for {target}"
