"""`python -m benchmarks.serving` as far as it goes with neither a GPU nor vLLM."""

import os
import subprocess
import sys

from nvfp4_dual_gemm import _paths

WITH_A_MADE_UP_GPU = """
import importlib.metadata, runpy, types, torch
torch.cuda.get_device_name = lambda: "none"
torch.cuda.get_device_properties = lambda: types.SimpleNamespace(total_memory=0)
importlib.metadata.version = str
runpy.run_module("benchmarks.serving", run_name="__main__", alter_sys=True)
"""


def test_a_case_gets_a_process_and_its_failure_is_logged(tmp_path):
    (tmp_path / "vllm.py").write_text("raise ImportError('the engine is absent')")
    result = subprocess.run(
        [sys.executable, "-c", WITH_A_MADE_UP_GPU, tmp_path / "results", "llama-ours"],
        env=os.environ | {"PYTHONPATH": f"{tmp_path}:{_paths.ROOT}"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and "llama-ours failed" in result.stderr
    assert "the engine is absent" in (tmp_path / "results/llama-ours/log").read_text()
