"""Builds the CUDA side: one launcher for all operators, and a unit for each operation and format.

Each is built at its first use, so that no call waits for kernels that it does not run.
"""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from .. import _build, _jit

_FORMATS = {torch.float16: "Float16", torch.bfloat16: "Bfloat16", torch.uint8: "Nvfp4"}
_FORMATS[torch.float4_e2m1fn_x2] = "Nvfp4"


def build_launcher(target: str) -> Path:
    # The portable kernel may be compiled from sm_80's PTX, which cannot wait for another kernel.
    dependent = f"NVFP4_DEPENDENT_LAUNCH={int(_jit.arch(target) >= 90)}"
    kernels = "library/quantize.cu", "library/quantize_tokens.cu"
    return _build.build("library/launcher.cpp", kernels, target, [dependent])


def build_unit(unit: str, activations: torch.dtype, target: str) -> Path:
    """`unit` is dual_gemm, gemm or experts."""
    defines = [f"NVFP4_ACTIVATIONS={_FORMATS[activations]}"]
    return _build.build(None, [f"library/{unit}.cu"], target, defines)


def unit_for(unit: str, activations: torch.dtype, device: torch.device) -> str:
    """What the launcher asks, through an operator, when it lacks a unit."""
    return str(build_unit(unit, activations, _build.target(device)))


def load_launcher(operator: str, tensors: Mapping[str, Tensor]) -> None:
    """Meanwhile builds the unit that the launcher will ask for, since each takes one core."""
    target = _build.target(next(t.device for t in tensors.values() if t.is_cuda))
    with ThreadPoolExecutor(1) as pool:
        if unit := _next_unit(operator, tensors):
            pool.submit(build_unit, *unit, target)  # Should it fail, the launcher's request will.
        torch.ops.load_library(str(build_launcher(target)))


def _next_unit(operator: str, tensors: Mapping[str, Tensor]) -> tuple[str, torch.dtype] | None:
    if operator == "quantize":
        return None
    if operator == "quantize_tokens":  # A layer's product follows, with a factor for each weight.
        return "dual_gemm" if "fixed2" in tensors else "gemm", torch.uint8
    unit = operator.removesuffix("_out").replace("gated", "dual")
    dtype = next(iter(tensors.values())).dtype
    return (unit, dtype) if dtype in _FORMATS else None
