"""submission.py, alone in an empty folder and with no GPU visible, builds and loads."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import submission
from disassembly import assert_clean
from machine import needs_cuda_torch

# Without a GPU, the furthest that a call can get is the launcher's refusal of its tensors.
CALL = """
import sys, torch, submission
sys.stdout = None
try:
    submission.custom_kernel([torch.ones(1)] * 10)
except RuntimeError as error:
    assert "a must be a CUDA tensor" in str(error), error
    assert submission.operators().config_names()
else:
    sys.exit("not refused")
"""


@pytest.fixture
def python(tmp_path):
    """Starts Python beside a copy of submission.py, with an empty cache."""
    folder = tmp_path / "an empty folder"
    folder.mkdir()
    shutil.copy(submission.__file__, folder)
    started = []

    def python(*arguments, arch="9.0", **variables):
        variables |= {"TORCH_CUDA_ARCH_LIST": arch, "NVFP4_TARGET": "", "CUDA_VISIBLE_DEVICES": ""}
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=folder,
            env=os.environ | variables | {"TORCH_EXTENSIONS_DIR": str(tmp_path / "a cache")},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        started.append(process)
        return process

    yield python
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def finish(process, status=0):
    output, _ = process.communicate(timeout=600)
    assert process.returncode == status, output
    return output


@needs_cuda_torch
def test_the_contests_runner_builds_then_imports(python):
    (library,) = map(Path, re.findall("built (.*)", finish(python("submission.py", arch="10.0a"))))
    assert_clean(library.with_name("build.log").read_text(), "100a")
    built_at = library.stat().st_mtime_ns
    finish(python("-c", CALL, arch="10.0a"))
    assert library.stat().st_mtime_ns == built_at


@needs_cuda_torch
def test_four_cold_imports_succeed_after_a_killed_build(python, tmp_path):
    killed = python("submission.py")
    while not list(tmp_path.rglob("build.ninja")):
        assert killed.poll() is None, finish(killed)
        time.sleep(0.1)
    time.sleep(1)
    os.killpg(killed.pid, signal.SIGKILL)
    finish(killed, -signal.SIGKILL)
    assert not list(tmp_path.rglob("nvfp4*.so"))

    for process in [python("-c", CALL) for _ in range(4)]:
        finish(process)
    (library,) = tmp_path.rglob("nvfp4*.so")
    assert {path.name for path in library.parent.iterdir()} == {library.name, "build.log", "lock"}
    assert_clean(library.with_name("build.log").read_text(), "90a")


@needs_cuda_torch
def test_edited_source_loads_beside_the_original(python):
    script = """
import submission
launcher = '''
#include <torch/csrc/stable/library.h>
#define LIBRARY(name) STABLE_TORCH_LIBRARY(name, m)
LIBRARY(TORCH_EXTENSION_NAME) { m.def("%s() -> ()"); }
'''
for name in ("original", "edited", "original"):
    sources = {"submission.cpp": launcher % name}
    library = submission.build("90a", sources, "submission.cpp", [])
    assert hasattr(submission.load(library), name)
"""
    finish(python("-c", script))


def test_no_gpu_and_no_target_is_explained(python):
    output = finish(python("submission.py", arch="7.5"), status=1)
    assert "TORCH_CUDA_ARCH_LIST" in output and "--emulate" in output and "Traceback" not in output
