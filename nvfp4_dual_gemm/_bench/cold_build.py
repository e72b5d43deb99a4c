"""The suite `build`: what `python submission.py` costs with an empty cache. It needs no GPU."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from nvfp4_dual_gemm import _paths
from nvfp4_dual_gemm._bench.report import Report


def measure(file: Path | None) -> Report:
    file = file or _paths.SUBMISSION
    with tempfile.TemporaryDirectory() as cache:
        start, cpu_start = time.perf_counter(), _cpu_seconds()
        environment = os.environ | {"TORCH_EXTENSIONS_DIR": cache}
        if subprocess.run([sys.executable, file], env=environment).returncode:
            raise RuntimeError(f"{file} failed to build")
        return {
            "file": str(file),
            "bytes": file.stat().st_size,
            "seconds": time.perf_counter() - start,
            "cpu_seconds": _cpu_seconds() - cpu_start,
        }


def as_text(report: Report) -> str:
    return (
        "{file} has {bytes} bytes. With an empty cache it builds in {seconds:.1f} s, "
        "using {cpu_seconds:.1f} s of CPU.".format_map(report)
    )


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
