"""The library's compiled kernels: a shared library for each operation and format of tokens."""

import ctypes
import functools
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from ctypes import POINTER, c_char_p, c_int, c_int64
from pathlib import Path
from typing import NamedTuple

import torch

from .. import _build, _jit

FORMATS = {
    torch.float16: "Float16",
    torch.bfloat16: "Bfloat16",
    torch.uint8: "Nvfp4",
    torch.float4_e2m1fn_x2: "Nvfp4",
}
PRODUCTS = ("gemm", "gated_gemm")
OPERATIONS = (*PRODUCTS, "experts", "ungated_experts")


class Binary(NamedTuple):
    operation: str  # A file of csrc/ops/.
    tokens: str = ""  # The format that its products multiply, if it has any.

    def __str__(self) -> str:
        return self.operation + f"_{self.tokens.lower()}" * (self.tokens in FORMATS.values())

    @property
    def source(self) -> str:
        return f"ops/{self.operation}.cu"

    @property
    def defines(self) -> list[str]:
        return [f"NVFP4_TOKENS={self.tokens}"] if self.tokens else []

    def path(self, target: str) -> Path:
        """Builds it, unless the wheel or the cache has it."""
        return _build.binary(str(self), self.source, target, self.defines)


QUANTIZE = Binary("quantize")
QUANTIZED_EXPERTS = {
    operation: Binary(f"quantized_{operation}", "Nvfp4")
    for operation in OPERATIONS
    if operation not in PRODUCTS
}
QUANTIZED_GATED_GEMM = Binary("quantized_gated_gemm", "Nvfp4")
ALL = (
    *(Binary(operation, tokens) for operation in OPERATIONS for tokens in ("Bfloat16", "Float16")),
    *(Binary(operation, "Nvfp4") for operation in PRODUCTS),
    *QUANTIZED_EXPERTS.values(),
    QUANTIZE,
)
SLABS = {tokens: Binary("slabs", tokens) for tokens in ("Bfloat16", "Float16")}
FP8_TARGET = "90a"
FP8 = {operation: Binary(f"fp8_{operation}", "Fp8") for operation in OPERATIONS}


def all_for(target: str) -> tuple[Binary, ...]:
    own = [QUANTIZED_GATED_GEMM] if _jit.arch(target) == 100 else []
    return (*ALL, *own, *(FP8 if target == FP8_TARGET else SLABS).values())


def exists_for(binary: Binary, device: torch.device) -> bool:
    return binary in all_for(_build.target(device))


def build_together(wanted: Iterable[tuple[Binary, str]]) -> Iterator[tuple[Binary, str, Path]]:
    """Each binary, its target and its file, as they are finished. Each build takes one core."""
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        builds = {pool.submit(binary.path, target): (binary, target) for binary, target in wanted}
        for build in as_completed(builds):
            yield *builds[build], build.result()
    finally:
        pool.shutdown(cancel_futures=True)


class Decision(ctypes.Structure):
    """Nvfp4Decision of csrc/host/interface.h."""

    _fields_ = (
        ("workspace_bytes", c_int64),
        *((name, c_int) for name in ("device", "sms", "shared_bytes", "config", "variant")),
    )


@functools.cache
def load(binary: Binary, target: str) -> ctypes.CDLL:
    """The functions of csrc/host/interface.h."""
    library = ctypes.CDLL(str(binary.path(target)))
    library.nvfp4_choose.argtypes = c_char_p, c_char_p, POINTER(Decision)
    for function in (library.nvfp4_choose, library.nvfp4_config_names):
        function.restype = c_char_p
    return library
