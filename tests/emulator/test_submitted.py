"""`check --emulate FILE.py` and `cost FILE.py`, on files as they are submitted."""

import json

import pytest
from probing import KERNELS

from nvfp4_dual_gemm import _paths
from nvfp4_dual_gemm._commands import main
from sources import PROVEN

SMALL = KERNELS / "submitted.py"
BUILD = "from torch.utils.cpp_extension import load_inline\nload_inline('x', '', {!r}, **{})"
BARE = {"no_implicit_headers": True, "is_python_module": False}


@pytest.fixture
def check(capfd):
    def check(file, *options, shape="3x8x128"):
        status = main(["check", "--emulate", str(file), "--shape", shape, *options])
        return status, "".join(capfd.readouterr())

    return check


def test_our_own_submission(check):
    status, output = check(_paths.SUBMISSION, "--shape", "1x1024x2048", shape="130x136x320x2")
    assert status == 0 and "2 of 2 shapes pass on the Blackwell emulator" in output, output


def test_a_pybind_file_is_checked_and_counted(check, capfd):
    status, output = check(SMALL)
    assert status == 0 and "tensor([1.], device='cuda:0')" in output, output
    assert main(["cost", str(SMALL), "--shape", "3x8x64", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["ctas"] == 2 * 3 * 8


@pytest.mark.slow
def test_host_code_that_uses_torch(check, monkeypatch):
    monkeypatch.setenv("BINDING", "tensors")
    status, output = check(SMALL)
    assert status == 0, output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("__syncthreads();", "", "[uninitialised] a read of shared memory"),
        ("len(a), len(b), 1,", "len(a), len(b) - 1, 1,", "[out-of-bounds] a write of 4 bytes"),
        ("i = 1; i < 64", "i = 1; i < 32", "outputs are wrong"),
        ("  multiply<<<", "  cudaDeviceReset(); multiply<<<", "calls cudaDeviceReset"),
        ("  multiply<<<", "  exit(0); multiply<<<", "called exit(0)"),
    ],
)
def test_a_flaw_fails(check, tmp_path, old, new, words):
    (tmp_path / "flawed.py").write_text(SMALL.read_text().replace(old, new))
    status, output = check(tmp_path / "flawed.py", "--lenient")
    assert status == 1 and words in output, output


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("from reference import ref_kernel as custom_kernel", "launched no kernel"),
        ("import triton.language", "needs Triton"),
        ("import cutlass.cute", "needs the CuTe DSL"),
        ("import torch; torch.cuda.CUDAGraph()", "does not stand in for torch.cuda.CUDAGraph"),
        (BUILD.format("#include <absent/thing.h>", BARE), "needs the header absent/thing.h"),
        (BUILD.format("#include <cute/no.hpp>\ncute::Int<1> i;", BARE), "no.hpp is not installed"),
    ],
    ids=["no_kernel", "triton", "cute_dsl", "graph", "header", "cutlass"],
)
def test_what_cannot_run_is_named(check, tmp_path, text, words):
    (tmp_path / "theirs.py").write_text(text)
    status, output = check(tmp_path / "theirs.py")
    assert status == 1 and words in output and "Traceback" not in output, output


@pytest.mark.slow
@pytest.mark.skipif(not PROVEN.exists(), reason="the contest entries are not at hand")
class TestContestEntries:
    @pytest.mark.parametrize("name", ["372571.py", "241202.py"])
    def test_passes_only_when_lenient(self, check, name):
        status, output = check(PROVEN / name, "--lenient", shape="256x3072x4096")
        assert status == 0 and "warning: [uniform-poll]" in output, output
        status, output = check(PROVEN / name, shape="256x512x256")
        assert status == 1 and "[uniform-poll]" in output, output

    def test_fails_with_a_wait_removed(self, check, tmp_path):
        lines = (PROVEN / "372571.py").read_text().splitlines(keepends=True)
        lines.remove(next(line for line in lines if "mbarrier_wait(mainloop" in line))
        (tmp_path / "hasty.py").write_text("".join(lines))
        status, output = check(tmp_path / "hasty.py", "--lenient", shape="256x3072x4096")
        assert status == 1 and "error: [" in output and "by `tcgen05.ld" in output, output
