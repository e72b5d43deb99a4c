"""The operators on real GPUs, and how to get them ready beforehand."""

from collections.abc import Iterable

import torch

from .. import _build, _jit
from . import binaries, first_load, rules, slabs
from .binaries import Binary
from .entry import Launch
from .kernels import Kernels
from .launch import gpu_launch
from .options import FP8, InputChoice, checked_input

_KERNELS = {  # By NVFP4_ARCH.
    80: "tall and portable kernels",
    90: "Hopper and portable kernels",
    100: "Blackwell, tall and portable kernels",
    120: "GeForce, tall and portable kernels",
}


def _checked_launch(binary: Binary, device: torch.device) -> Launch:
    launch = gpu_launch(binary, device)
    first_load.require_sound(binary, device)
    return slabs.or_by_slabs(launch, _checked_launch, binary, device)


KERNELS = Kernels("cuda", _checked_launch)


def prepare(
    device: torch.device | str | int = "cuda",
    dtype: torch.dtype = torch.bfloat16,
    *,
    operations: Iterable[str] = binaries.OPERATIONS,
    quantize_input: InputChoice = False,
) -> str:
    """Loads the kernels for `device` now, so that no later call waits for them, and names them.

    Those that neither the wheel nor the cache has are built, in parallel. Any number of processes
    may do this at once, and each binary is built by one of them.

    Args:
        dtype: that of the layers' inputs, float16 or bfloat16.
        operations: some of "gemm" (NVFP4Linear), "gated_gemm" (NVFP4SwiGLU), "experts" and
            "ungated_experts".
        quantize_input: True if any layer rounds its input to NVFP4, or "fp8" if any may take FP8.
    """
    device, operations = torch.device(device), set(operations)
    quantize_input = checked_input(quantize_input)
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
    target = _build.target(device)
    takes_fp8 = quantize_input == FP8 and target == binaries.FP8_TARGET
    if takes_fp8:
        wanted += [binaries.FP8[operation] for operation in operations]
    elif quantize_input is True:
        wanted += [Binary(each, "Nvfp4") for each in binaries.PRODUCTS if each in operations]
        wanted += [each for name, each in binaries.QUANTIZED_EXPERTS.items() if name in operations]
        wanted += [binaries.QUANTIZE]
        if "gated_gemm" in operations and binaries.QUANTIZED_GATED_GEMM in binaries.all_for(target):
            wanted += [binaries.QUANTIZED_GATED_GEMM]
    if device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    wanted += {binaries.SLABS[each.tokens] for each in wanted if slabs.least_tokens(each, device)}
    for binary, _, _ in binaries.build_together((binary, target) for binary in wanted):
        _checked_launch(binary, device)
    return f"the {_KERNELS[_jit.arch(target)]}, built for {target}" + ", with FP8" * takes_fp8
