"""`check`: holds a kernel to the reference, shape by shape."""

import sys
import textwrap
import time
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from nvfp4_dual_gemm._bench.kernels import Data, Kernel, load_kernel
from nvfp4_dual_gemm._bench.shapes import RANKED, SEED, TESTED, Shape
from nvfp4_dual_gemm._commands.memory import require_room
from nvfp4_dual_gemm._paths import reference
from nvfp4_dual_gemm.emulator import api
from nvfp4_dual_gemm.emulator.submitted import process

_EMULATOR = "the Blackwell emulator"
_ARCHES = {"100a": 100, "120f": 120}


def run(
    shapes: Sequence[Shape] | None,
    file: Path | None,
    emulate: bool,
    source: Path | None,
    lenient: bool,
    target: str | None,
) -> bool:
    shapes = shapes or TESTED + RANKED
    on_gpu = not emulate and torch.cuda.is_available()
    for shape in shapes:
        require_room(shape, checked=True, on_gpu=on_gpu)
    if not emulate:
        place = torch.cuda.get_device_name() if on_gpu else "the CPU"
        return _check_all(load_kernel(file), shapes, place)
    if (target := target or "100a") not in _ARCHES:
        raise RuntimeError(f"--target must be one of {', '.join(_ARCHES)} here, but is {target}")
    arch = _ARCHES[target]
    if file is None:

        def kernel(data: Data) -> torch.Tensor:
            api.run(data, source=source, strict=not lenient, arch=arch)
            return data[-1]

        return _check_all(kernel, shapes, _EMULATOR)
    print(f"loading {file.name}; a first build takes a minute or two", file=sys.stderr)
    with process.loaded(file, load_kernel, strict=not lenient, arch=arch) as submission:
        return _check_all(lambda data: submission.run(data)[0], shapes, _EMULATOR)


def _check_all(kernel: Kernel, shapes: Sequence[Shape], place: str) -> bool:
    passed = 0
    warned: set[str] = set()
    for number, shape in enumerate(shapes, 1):
        print(f"[{number:2}/{len(shapes)}] {shape!s:<20}", end="", flush=True)
        start = time.perf_counter()
        right = False
        try:
            with warnings.catch_warnings(record=True) as caught:  # Held until the line is whole.
                right, message = _check(kernel, shape, emulated=place == _EMULATOR)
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


def _check(kernel: Kernel, shape: Shape, emulated: bool) -> tuple[bool, str]:
    data = reference().generate_input(*shape, SEED)
    if emulated:
        data = tuple(tensor.cpu() for tensor in data)
    expected = reference().ref_kernel(data)  # First, in case the kernel alters its inputs.
    output = kernel(data)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return reference().compare(output, expected)
