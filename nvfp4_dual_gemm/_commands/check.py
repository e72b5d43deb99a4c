"""`check`: holds a kernel to the reference, shape by shape."""

import functools
import sys
import textwrap
import time
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from nvfp4_dual_gemm._bench.kernels import Data, Kernel, load_kernel
from nvfp4_dual_gemm._bench.shapes import RANKED, SEED, TESTED, Shape
from nvfp4_dual_gemm._paths import reference


def run(
    shapes: Sequence[Shape] | None,
    file: Path | None,
    emulate: bool,
    source: Path | None,
    lenient: bool,
) -> bool:
    shapes = shapes or TESTED + RANKED
    if emulate:
        kernel: Kernel = functools.partial(_emulate, source=source, strict=not lenient)
        place = "the Blackwell emulator"
    else:
        kernel = load_kernel(file)
        place = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"

    passed = 0
    warned: set[str] = set()
    for number, shape in enumerate(shapes, 1):
        print(f"[{number:2}/{len(shapes)}] {shape!s:<20}", end="", flush=True)
        start = time.perf_counter()
        right = False
        try:
            with warnings.catch_warnings(record=True) as caught:  # Held until the line is whole.
                right, message = _check(kernel, shape)
        finally:
            seconds = time.perf_counter() - start
            print(f"{'ok' if right else 'FAILED':<7}{seconds:6.1f} s", flush=True)
        for text in (str(warning.message) for warning in caught):
            if (headline := text.partition("\n")[0]) not in warned:
                warned.add(headline)
                print(f"warning: {text}", file=sys.stderr)
        if not right:
            print(textwrap.indent(message, " " * 8))
        passed += right
    print(f"{passed} of {len(shapes)} shapes pass on {place}")
    return passed == len(shapes)


def _check(kernel: Kernel, shape: Shape) -> tuple[bool, str]:
    data = reference().generate_input(*shape, SEED)
    expected = reference().ref_kernel(data)  # First, in case the kernel alters its inputs.
    output = kernel(data)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return reference().compare(output, expected)


def _emulate(data: Data, source: Path | None, strict: bool) -> torch.Tensor:
    from nvfp4_dual_gemm.emulator import custom_kernel

    on_cpu = tuple(tensor.cpu() for tensor in data)
    return custom_kernel(on_cpu, source=source, strict=strict).to(data[0].device)
