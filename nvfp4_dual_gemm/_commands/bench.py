"""`bench`: checks a kernel, then times it beside its peers and the hardware floor."""

import json
from collections.abc import Sequence
from pathlib import Path

from nvfp4_dual_gemm._bench import cold_build, operation, report, timing
from nvfp4_dual_gemm._bench.shapes import LAYER_SUITES, Shape
from nvfp4_dual_gemm._commands.child import stdout_to_stderr


def run(suite: str, shapes: Sequence[Shape] | None, file: Path | None, as_json: bool) -> bool:
    with stdout_to_stderr():
        result = {"suite": suite} | _measure(suite, shapes, file)
    as_text = cold_build.as_text if suite == "build" else report.as_table
    print(json.dumps(result, indent=2) if as_json else as_text(result))
    return True


def _measure(suite: str, shapes: Sequence[Shape] | None, file: Path | None) -> report.Report:
    if suite == "build":
        return cold_build.measure(file)
    timing.require_gpu("bench")
    if suite in LAYER_SUITES:
        from nvfp4_dual_gemm._bench import chain, serving  # Only CUDA's torch has their Triton.

        suites = {"mlp": serving.mlp, "experts": serving.experts, "fp8": serving.fp8}
        return suites.get(suite, chain.measure)()
    return operation.models(shapes, file) if suite == "models" else operation.ranked(shapes, file)
