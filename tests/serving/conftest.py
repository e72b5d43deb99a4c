"""These tests start the real vLLM: on a GPU with its compiler and graphs, or else on a CPU.

`make test-vllm` sets up their environment. Without vLLM, they are not collected.
"""

import logging
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

if find_spec("vllm"):
    sys.path.append(str(Path(__file__).parents[1] / "models"))
    pytest.register_assert_rewrite("engines")
    os.environ |= {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # One rank then costs no second import of vLLM.
    }
    if not torch.cuda.is_available():
        os.environ |= {
            "TORCH_CPU_PLATFORM": "1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_CPU_CI_ENV": "1",  # The compiler traces the model, but writes no C++.
        }
else:
    collect_ignore_glob = ["*"]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "checkpoint"


@pytest.fixture
def log(monkeypatch):
    """Our lines of vLLM's log, from this process. A handler would not outlive vLLM's set-up."""
    lines = []
    keep = [lambda record: lines.append(record.getMessage()) or True]
    monkeypatch.setattr(logging.getLogger("vllm.nvfp4_dual_gemm"), "filters", keep)
    return lines
