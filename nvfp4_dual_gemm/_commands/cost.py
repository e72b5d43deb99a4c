"""`cost`: prints the counts from an emulated run."""

import json
import warnings
from pathlib import Path

from nvfp4_dual_gemm._bench.kernels import load_kernel
from nvfp4_dual_gemm._bench.shapes import SEED, Shape
from nvfp4_dual_gemm._commands.child import stdout_to_stderr
from nvfp4_dual_gemm._commands.memory import require_room
from nvfp4_dual_gemm._paths import reference
from nvfp4_dual_gemm.emulator import api
from nvfp4_dual_gemm.emulator.submitted import process


def run(shape: Shape, file: Path | None, source: Path | None, as_json: bool) -> bool:
    require_room(shape, checked=False)
    with stdout_to_stderr():
        counts = _count_file(file, shape) if file else api.cost(*shape[:3], source=source)
    if as_json:
        print(json.dumps(counts, indent=2))
        return True
    theirs = file or source
    print(
        f"{theirs.name if theirs else 'Our kernel'} on {shape}: counted in the emulator, not timed"
    )
    width = max(map(len, counts))
    for name, value in counts.items():
        print(f"{name:<{width}}  {round(value, 3):>10.10g}")
    return True


def _count_file(file: Path, shape: Shape) -> dict[str, float]:
    warnings.simplefilter("ignore", api.Departure)
    with process.loaded(file, load_kernel, strict=False) as submission:
        data = [tensor.cpu() for tensor in reference().generate_input(*shape, SEED)]
        return submission.run(data)[1].counts
