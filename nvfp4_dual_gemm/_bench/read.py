"""Calls csrc/bench/read.cu, the kernel that only reads the operands."""

import ctypes
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from nvfp4_dual_gemm import _build
from nvfp4_dual_gemm._bench.kernels import Data
from nvfp4_dual_gemm._bench.timing import Call


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(str(_build.binary("read", "bench/read.cu", _build.target())))


def checked_calls(inputs: Sequence[Data]) -> list[Call]:
    """A call for each input, once the kernel's sum of one of them shows that it skips nothing."""
    total = torch.zeros((), dtype=torch.int32, device="cuda")
    _call(inputs[0], total, report=True)()
    expected = sum(int(words.sum()) for words in _operands(inputs[0]))
    if (int(total) - expected) % 2**32:
        raise RuntimeError("it did not read every byte once")
    return [_call(data, total, report=False) for data in inputs]


def _operands(data: Data) -> list[Tensor]:
    """The codes and the blocked scales, each as the 32-bit words that it occupies."""
    tensors = (tensor.view(torch.uint8) for tensor in (*data[:3], *data[6:9]))
    return [tensor.as_strided([tensor.numel()], [1]).view(torch.int32) for tensor in tensors]


def _call(data: Data, total: Tensor, report: bool) -> Call:
    numbers = [x for words in _operands(data) for x in (words.data_ptr(), len(words) // 4)]
    pairs = (ctypes.c_int64 * len(numbers))(*numbers)
    sms = torch.cuda.get_device_properties(total.device).multi_processor_count
    read_operands = library().read_operands

    def call() -> None:
        if status := read_operands(pairs, sms, report, ctypes.c_void_p(total.data_ptr())):
            raise RuntimeError(f"its launch failed with CUDA error {status}")

    return call
