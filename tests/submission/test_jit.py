"""The builder, on sources of a few lines: its cache, its errors and its search for a toolkit."""

import ctypes
import errno
import fcntl
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from machine import needs_cuda_torch
from nvfp4_dual_gemm import _build, _jit, _sources

SOURCES = {
    "inner/answer.h": 'extern "C" [[gnu::visibility("default")]] int answer() { return 1; }',
    "host.cpp": '#include "inner/answer.h"',
    "inner/device.cu": """
        #include "inner/answer.h"
        __global__ void kernel() {}
    """,
}


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def build_host():
    return _jit.build("90a", SOURCES, "host.cpp", [])


@needs_cuda_torch
def test_threads_build_an_extension_and_a_binary_in_an_awkward_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "Ann's cache, caf\xe9"))
    monkeypatch.setattr(_sources, "gather", lambda _: SOURCES)
    with ThreadPoolExecutor(3) as pool:
        binary = pool.submit(_build.binary, "answer", "inner/device.cu", "80")
        builds = [pool.submit(build_host), pool.submit(build_host), binary]
    assert [ctypes.CDLL(each.result()).answer() for each in builds] == [1, 1, 1]

    monkeypatch.setattr(_jit, "toolkit", lambda *_: pytest.fail("a warm cache needs no compiler"))
    assert build_host() == builds[0].result()


@needs_cuda_torch
def test_a_damaged_library_is_rebuilt(cache, tmp_path):
    library = build_host()
    whole = library.read_bytes()
    damages = {
        "cut": lambda: library.write_bytes(whole[: len(whole) // 2]),
        "emptied": lambda: library.write_bytes(b""),
        "holed": lambda: library.write_bytes(whole[:4096] + bytes(4096) + whole[8192:]),
        "removed": library.unlink,
    }
    for name, damage in damages.items():
        damage()
        assert build_host() == library
        assert ctypes.CDLL(shutil.copy(library, tmp_path / f"{name}.so")).answer() == 1


@needs_cuda_torch
def test_a_file_system_without_locks_is_explained(cache, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(RuntimeError, match=r"No locks available\. Set TORCH_EXTENSIONS_DIR"):
        build_host()


@needs_cuda_torch
def test_a_cache_that_is_no_folder_is_explained(cache):
    cache.touch()
    with pytest.raises(RuntimeError, match=r"cannot build in .*cache.*Set TORCH_EXTENSIONS_DIR"):
        build_host()


@needs_cuda_torch
def test_a_failed_build_names_the_line_and_the_log(cache):
    sources = {"host.cpp": "", "kernels.cu": "\n// One.\nint two = three;\n"}
    with pytest.raises(RuntimeError, match=r"(?s)CUDA_HOME.*build\.log.*kernels\.cu\(2\): error"):
        _jit.build("90a", sources, "host.cpp", ["kernels.cu"])
    assert not list(cache.rglob("*.so"))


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
