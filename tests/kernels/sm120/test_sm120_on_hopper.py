"""The whole GeForce kernel on a real GPU, with software in place of its one new instruction."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import as_geforce
from nvfp4_dual_gemm import _build
from nvfp4_dual_gemm._paths import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

CONTEST_TESTS = Path(__file__).parents[1] / "test_gpu.py"


@pytest.fixture(autouse=True)
def on_hopper(monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{Path(as_geforce.__file__).parent}")


def run(*arguments, under=()):
    command = [*under, sys.executable, as_geforce.__file__, *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    print(*result.stdout.splitlines()[-2:], sep="\n")
    return result.stdout


def test_the_contests_gpu_tests():
    run("-m", "pytest", "-q", CONTEST_TESTS, "-k", "not mma and not sanitizer and not borrows")


def test_every_config_of_the_library():
    assert "ok       GeForce 128x128" in run("-m", "nvfp4_dual_gemm", "check", "--library")


@pytest.mark.parametrize("tool", ["memcheck", "synccheck", "racecheck"])
def test_compute_sanitizer(tool, monkeypatch):
    sanitizer = shutil.which("compute-sanitizer") or shutil.which(
        "compute-sanitizer", path=_build.nvcc().parent
    )
    if not sanitizer:
        pytest.skip("compute-sanitizer is not installed")
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    under = sanitizer, f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"
    printed = run(CONTEST_TESTS, "32x64", "64x64", "128x64", "128x128", under=under)
    assert "4 kernels are right" in printed
    assert re.search("ERROR SUMMARY: 0 errors|RACECHECK SUMMARY: 0 hazards", printed)
