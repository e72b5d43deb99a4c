"""The launcher and its units build, and find each other."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from nvfp4_dual_gemm._library import native

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")

SLOW_TARGETS = [pytest.param(t, marks=pytest.mark.slow) for t in ("90a", "103a", "80", "120")]
UNITS = [
    (unit, dtype)
    for unit in ("dual_gemm", "gemm", "experts")
    for dtype in (torch.half, torch.bfloat16)
]
UNITS += [("dual_gemm", torch.uint8), ("gemm", torch.uint8)]


def assert_no_spills(library):
    spills = [line for line in (library.parent / "build.log").open() if "spill" in line]
    assert spills and all(" 0 bytes spill stores" in line for line in spills)


@pytest.mark.parametrize("target", ["100a", *SLOW_TARGETS])
def test_the_launcher_registers_every_operator_and_finds_a_unit(target, pytestconfig, monkeypatch):
    """In a child, because the library may be for another GPU than this machine's."""
    monkeypatch.setenv("NVFP4_TARGET", target)
    with ThreadPoolExecutor() as pool:
        unit = pool.submit(native.build_unit, "experts", torch.bfloat16, target)
        launcher = native.build_launcher(target)
    script = f"""
import ctypes, torch, nvfp4_dual_gemm
operators = torch.ops.nvfp4_dual_gemm
torch.ops.load_library({str(launcher)!r})
for name in "gated_gemm gated_gemm_out gemm gemm_out experts quantize quantize_tokens".split():
    assert getattr(operators, name).default.has_kernel_for_dispatch_key("CUDA")
assert operators._unit("experts", torch.bfloat16, "cuda:0") == {str(unit.result())!r}
ctypes.CDLL({str(unit.result())!r}).nvfp4_plan_experts
"""
    subprocess.run([sys.executable, "-c", script], cwd=pytestconfig.rootpath, check=True)
    assert_no_spills(launcher)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["80", "90a", "100a"])
@pytest.mark.parametrize(("unit", "dtype"), UNITS, ids=str)
def test_every_unit_builds_without_spills(unit, dtype, target):
    assert_no_spills(native.build_unit(unit, dtype, target))
