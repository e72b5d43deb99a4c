"""Runs Python with the builds for sm_120 on Hopper, where software stands in for their FP4 MMA.

    python tests/support/as_geforce.py -m pytest -m gpu tests/kernels/test_gpu.py

`submission` is then the file of `bundle --target 120f`. The kernel sizes its shared memory for
sm_120 wherever it runs.
"""

import os
import runpy
import sys
import tempfile
from pathlib import Path

from nvfp4_dual_gemm import _jit, _paths
from nvfp4_dual_gemm._commands import bundle

SOFTWARE_FP4 = Path(__file__).resolve().with_name("software_fp4")


def build_for_hopper(builder):
    real_flags = builder.nvcc_flags
    # A build's name holds a hash of its flags, but not of the files that they point to.
    version = builder.name_for("-DSTAND_IN", (SOFTWARE_FP4 / "ptx/mma_fp4.cuh").read_text())

    def nvcc_flags(target):
        flags = [flag.replace("_120f", "_90a") for flag in real_flags(target)]
        return [f"-I{SOFTWARE_FP4}", version, *flags] if target == "120f" else flags

    builder.nvcc_flags = nvcc_flags


if __name__ == "__main__":
    os.environ["NVFP4_TARGET"] = "120f"
    with tempfile.TemporaryDirectory() as folder:
        bundle.run(check=False, target="120f", output=(file := Path(folder, "submission.py")))
        sys.modules["submission"] = _paths.import_file(file, "submission")
        build_for_hopper(_jit), build_for_hopper(sys.modules["submission"])
        is_module = sys.argv[1] == "-m"
        del sys.argv[: 1 + is_module]
        (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
