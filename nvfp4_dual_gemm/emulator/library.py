"""The library's operators on an emulated GPU, through the same rules and calls as on a real one."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nvfp4_dual_gemm._library import calls
from nvfp4_dual_gemm._library.binaries import PRODUCTS, QUANTIZE, Binary
from nvfp4_dual_gemm._library.kernels import Kernels
from nvfp4_dual_gemm.emulator import api
from nvfp4_dual_gemm.emulator.report import Report

_ENTRY = Path(__file__).with_name("entries") / "library.cu"


class EmulatedKernels(Kernels):
    """Takes CPU tensors. `options` go to `call`, and `reports` has one for each call made."""

    def __init__(
        self, config: str = "", call: Callable[..., Report] = api.call, **options: Any
    ) -> None:
        super().__init__("cpu", lambda binary, _: partial(self._launch, binary))
        self._config, self._call, self._options = config, call, options
        self.reports: list[Report] = []

    def _launch(self, binary: Binary, call: bytes, tensors: Sequence[Tensor | None]) -> None:
        names: Sequence[str] = calls.EXPERTS_TENSORS
        if binary == QUANTIZE or binary.operation in PRODUCTS:
            names = calls.QUANTIZE_TENSORS if binary == QUANTIZE else calls.PRODUCT_TENSORS
        named = dict(zip(names, tensors, strict=False))
        outputs = {name: t for name, t in named.items() if name.startswith("out") and t is not None}
        for output in outputs.values():  # What is left unwritten is then NaN, in any of our types.
            output.view(torch.uint8).fill_(0xFF)
        struct = torch.frombuffer(bytearray(call), dtype=torch.uint8)
        arguments = {**named, "call": struct, "config": self._config}
        options = {"writable": outputs, "defines": _defines(binary), **self._options}
        self.reports.append(self._call(_ENTRY, arguments, **options))


def config_names(binary: Binary, **options: Any) -> list[str]:
    return api.config_names(path=_ENTRY, defines=_defines(binary), **options)


def _defines(binary: Binary) -> list[str]:
    return [f"NVFP4_SOURCE={binary.source}", *binary.defines]
