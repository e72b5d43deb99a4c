"""submission.py, alone in an empty folder and with no GPU visible, builds and loads."""

import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import submission
from nvfp4_dual_gemm import _build, _jit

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
needs_cuda_torch = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")


@pytest.fixture
def python(tmp_path):
    """Starts Python beside a copy of submission.py, with an empty cache."""
    folder = tmp_path / "an empty folder"
    folder.mkdir()
    shutil.copy(submission.__file__, folder)
    started = []

    def python(*arguments, arch="9.0", **variables):
        variables |= {"TORCH_CUDA_ARCH_LIST": arch, "CUDA_VISIBLE_DEVICES": ""}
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


def slowdowns(log):
    """The lines in which ptxas reports local memory, serialised wgmma or an ignored setmaxnreg."""
    return re.findall(r".*(?:\b[1-9]\d* bytes (?:spill|stack)|Performance Loss|C75\d\d).*", log)


@needs_cuda_torch
@pytest.mark.parametrize(
    ("arch", "target"), [("9.0", "90a"), ("10.0a", "100a"), ("7.5;10.3", "103a")]
)
def test_target_builds_cleanly_and_loads(python, arch, target):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    output = finish(python("submission.py", arch=arch))
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime < 60

    (library,) = map(Path, re.findall("built (.*)", output))
    log = library.with_name("build.log").read_text()
    assert re.search(f"entry function '.*dual_gemm.*' for 'sm_{target}'", log)
    assert "0 bytes spill stores" in log and slowdowns(log) == []
    built_at = library.stat().st_mtime_ns
    finish(python("-c", CALL, arch=arch))
    assert library.stat().st_mtime_ns == built_at


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("volatile float x[999]; x[int(p[1])] = 1; *p = x[int(*p)];", "stack"),
        (
            """float d[4] = {};
            for (int i = 0; i < *p; ++i, d[0] *= p[i])
              asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, "
                           "%4, %4, 1, 1, 1, 0, 0;"
                           : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(p));
            *p = d[0] + d[1] + d[2] + d[3];""",
            "is injected",
        ),
    ],
    ids=["local_memory", "serialised_wgmma"],
)
def test_slowdowns_are_noticed(tmp_path, body, words):
    (tmp_path / "slow.cu").write_text(f"__global__ void slow(float* p) {{ {body} }}")
    command = [_build.nvcc(), "-gencode=arch=compute_90a,code=sm_90a", "-Xptxas=-v", "-cubin"]
    result = subprocess.run([*command, "slow.cu"], cwd=tmp_path, capture_output=True, text=True)
    assert any(words in line for line in slowdowns(result.stderr)), result.stderr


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
    sources = {"submission.cpp": launcher % name, "kernels.cu": ""}
    library = submission.build("90a", sources, "submission.cpp", [])
    assert hasattr(submission.load(library), name)
"""
    finish(python("-c", script))


@needs_cuda_torch
def test_a_failed_build_names_the_line_and_the_log(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    sources = {"submission.cpp": "", "kernels.cu": "\n// One.\nint two = three;\n"}
    with pytest.raises(RuntimeError, match=r"(?s)CUDA_HOME.*build\.log.*kernels\.cu\(2\): error"):
        _jit.build("90a", sources, "submission.cpp", ["kernels.cu"])
    assert not list(tmp_path.rglob("*.so"))


def fake_nvcc(home, script):
    (home / "bin").mkdir(parents=True)
    (home / "bin/nvcc").write_text(f"#!/bin/sh\n{script}\n")
    (home / "bin/nvcc").chmod(0o755)
    return home


def test_a_wrapper_script_leads_to_the_real_toolkit(monkeypatch, tmp_path):
    real = _build.cuda_home()
    monkeypatch.setenv("CUDA_HOME", str(fake_nvcc(tmp_path, f'exec "{_build.nvcc()}" "$@"')))
    assert _build.cuda_home() == real


def test_pips_toolkit_stands_in_for_an_old_one_and_its_absence_is_explained(monkeypatch, tmp_path):
    says = "echo -D__CUDACC_VER_MAJOR__={} -D__CUDACC_VER_MINOR__={} >&2".format
    monkeypatch.setenv("CUDA_HOME", str(fake_nvcc(tmp_path / "old", says(12, 8))))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        with pytest.raises(RuntimeError, match=r"nvcc 12\.9 or later.*CUDA_HOME.*pip install"):
            _build.cuda_home()
        from_pip = fake_nvcc(tmp_path / "nvidia/cu13", says(13, 0))
        assert _build.cuda_home() == from_pip.resolve()
        assert _jit.toolkit("90a") == ((tmp_path / "old").resolve(), "12.8")


def test_no_gpu_and_no_target_is_explained(python):
    output = finish(python("submission.py", arch="7.5"), status=1)
    assert "TORCH_CUDA_ARCH_LIST" in output and "--emulate" in output and "Traceback" not in output


@pytest.mark.parametrize(
    ("capability", "target"), [((10, 3), "103a"), ((8, 9), "89"), ((12, 0), "120"), ((7, 5), None)]
)
def test_the_gpu_present_decides_the_target(monkeypatch, capability, target):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "This GPU")
    if target:
        assert _jit.targets() == [target]
    else:
        with pytest.raises(RuntimeError, match=r"needs compute capability 8\.0, .* GPU has 7\.5"):
            _jit.targets()
