"""Compiles our kernels with the toolkit in use, and reads its machine code."""

import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from nvfp4_dual_gemm import _build, _jit
from nvfp4_dual_gemm._paths import CSRC
from nvfp4_dual_gemm._sources import CONTEST_KERNELS


def tool(name):
    folders = [*(f"{entry}/nvidia/cu13/bin" for entry in sys.path), f"{_build.cuda_home()}/bin"]
    return shutil.which(name, path=os.pathsep.join(folders)) or pytest.skip(f"needs {name}")


def compiled(target, kernel="dual_gemm_kernel", binary=None):
    """The report of ptxas, and the listing of each instance of `kernel` by its mangled name.

    They are the contest's, or those in one of the library's binaries, just as it ships.
    """
    report, listings = _compiled(target, binary)
    return report, {name: text for name, text in listings.items() if kernel in name}


@functools.cache
def _compiled(target, binary):
    with tempfile.TemporaryDirectory() as folder:
        if binary:
            path = binary.path(target)
            report = path.with_name("build.log").read_text()
            subprocess.check_output([tool("cuobjdump"), "-xelf", "all", path], cwd=folder)
        else:
            output = "-cubin", "-o", Path(folder, "kernels.cubin")
            command = [_build.nvcc(), *_jit.nvcc_flags(target), *output, CONTEST_KERNELS]
            build = subprocess.run(command, cwd=CSRC, capture_output=True, text=True)
            assert build.returncode == 0, build.stderr
            report = build.stderr
        cubin = max(Path(folder).glob("*.cubin"), key=lambda file: file.stat().st_size)
        listing = subprocess.check_output([tool("nvdisasm"), "-c", cubin], text=True)
    kernels = (part.split(":", 1) for part in listing.split("\n.text.")[1:])
    return report, dict(kernels)


def slowdowns(log):
    """The lines in which ptxas reports local memory, serialised wgmma or an ignored setmaxnreg."""
    return re.findall(r".*(?:\b[1-9]\d* bytes (?:spill|stack)|Performance Loss|C75\d\d).*", log)


def assert_clean(log, target):
    assert re.search(f"entry function '.*' for 'sm_{target}'", log)
    assert "0 bytes spill stores" in log and slowdowns(log) == [], slowdowns(log)


def parse(listing):
    """A kernel's instructions, and the index of the one that each label stands before."""
    code, labels = [], {}
    for label, instruction in re.findall(r"(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/\s+([^;]+);", listing):
        if label:
            labels[label] = len(code)
        else:
            code.append(" ".join(instruction.split()))
    return code, labels
