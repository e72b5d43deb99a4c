"""`cost`: prints the counts from an emulated run."""

import json
from pathlib import Path

from nvfp4_dual_gemm._bench.shapes import Shape
from nvfp4_dual_gemm.emulator.api import cost


def run(shape: Shape, source: Path | None, as_json: bool) -> bool:
    counts = cost(shape.m, shape.n, shape.k, source=source)
    if as_json:
        print(json.dumps(counts, indent=2))
        return True
    print(
        f"{source.name if source else 'Our kernel'} on {shape}: counted in the emulator, not timed"
    )
    width = max(map(len, counts))
    for name, value in counts.items():
        print(f"{name:<{width}}  {round(value, 3):>10.10g}")
    return True
