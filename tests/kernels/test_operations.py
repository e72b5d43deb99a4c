"""An operation that a kernel cannot do, or whose parts are not included, does not compile."""

import subprocess

import pytest

from nvfp4_dual_gemm import _build, _jit, _paths

SOURCE = """
#include "core/tokens_16bit.cuh"
#include "epilogues/gated.cuh"
#include "epilogues/linear.cuh"
#include "kernels/{header}.cuh"
#include "orders/dense.h"
#include "orders/routed.h"
#include "orders/unsorted.h"
using namespace nvfp4;
auto config = {kernel}::config<Operation<{operation}>, {sizes}>("");
"""
SIZES = {"portable": "8", "sm90": "16, 128, sm90::kAlone", "sm90_few": "8", "sm100": "256, 64, 0"}


@pytest.mark.parametrize(
    ("header", "operation", "words"),
    [
        ("portable/configs", "Nvfp4, Dense, Gated<true>", None),
        ("portable/configs", "Nvfp4, Dense, Linear<true>", "incomplete type"),
        ("portable/library_parts", "Nvfp4, Unsorted, Gated<true>", "only 16-bit tokens can be"),
        ("sm90/configs", "Nvfp4, Dense, Gated<true>, true", "incomplete type"),
        ("sm90/library_parts", "Float16, Unsorted, Gated<false>", "this kernel is dense, or"),
        ("sm90_few/configs", "Nvfp4, Dense, Gated<true>", "this kernel takes 16-bit tokens"),
        ("sm100/library_parts", "Bfloat16, Dense, Gated<false>", "take NVFP4 tokens"),
    ],
)
def test_compiling(tmp_path, header, operation, words):
    kernel = header.partition("/")[0]
    source = SOURCE.format(header=header, kernel=kernel, operation=operation, sizes=SIZES[kernel])
    (tmp_path / "op.cu").write_text(source)
    flags = _jit.nvcc_flags("100a" if kernel == "sm100" else "90a")
    command = [_build.nvcc(), *flags, "-ptx", tmp_path / "op.cu", "-o", tmp_path / "op.ptx"]
    result = subprocess.run(command, cwd=_paths.CSRC, capture_output=True, text=True)
    assert words in result.stderr if words else result.returncode == 0, result.stderr
