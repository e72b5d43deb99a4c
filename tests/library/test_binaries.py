"""The library's binaries build with no GPU, and load with no compiler."""

import os
import subprocess
import sys

import pytest
import torch

from disassembly import assert_clean
from nvfp4_dual_gemm import NVFP4Linear, _build, _jit, prepare
from nvfp4_dual_gemm._commands import main
from nvfp4_dual_gemm._library import binaries, entry


def test_build_makes_what_loads_with_no_compiler_and_no_torch(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(binaries, "all_for", lambda _: [binaries.QUANTIZE])
    assert main(["build", "--target", "100a", "80", "--output", str(tmp_path)]) == 0
    assert "[ 2/2]" in capsys.readouterr().out
    files = sorted(tmp_path.iterdir())
    assert [file.name.split("_")[:2] for file in files] == [
        ["entry", "compute"],
        ["quantize", "100a"],
        ["quantize", "80"],
    ]
    script = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).nvfp4_run"
    subprocess.run([sys.executable, "-S", "-c", script, files[1]], env={}, check=True)

    monkeypatch.setattr(_jit, "toolkit", lambda *_: pytest.fail("it looked for a compiler"))
    monkeypatch.setattr(torch, "__version__", "99.0")
    assert binaries.QUANTIZE.path("100a").read_bytes() == files[1].read_bytes()
    assert entry.path().read_bytes() == files[0].read_bytes()


def test_a_call_that_fails_returns_its_message():
    decision = binaries.Decision(device=999)
    message = binaries.load(binaries.QUANTIZE, "80").nvfp4_choose(bytes(256), b"", decision)
    assert message.startswith(b"nvfp4_dual_gemm: cudaSetDevice")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_build_with_no_gpu_asks_for_a_target(monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", {})
    assert main(["build"]) == 1
    assert "name a --target" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"dtype": torch.float32}, "dtype must be torch.bfloat16 or torch.float16"),
        ({"operations": ["gemm", "mlp"]}, "operations must be some of gemm, .* but has 'mlp'"),
        ({"device": "meta"}, "device must be a CPU or a CUDA device, but is meta"),
    ],
)
def test_prepare_refuses(arguments, words):
    with pytest.raises(ValueError, match=words):
        prepare(**{"device": "cpu"} | arguments)


def test_prepare_leaves_nothing_to_build(device, monkeypatch):
    served = prepare(device, operations=["gemm"], quantize_input=True)
    assert ("portable" in served) == (device == "cuda")
    monkeypatch.setattr(_build, "binary", lambda *_: pytest.fail("it looked for a binary"))
    for rounds in (False, True):
        layer = NVFP4Linear.from_linear(torch.nn.Linear(64, 8), quantize_input=rounds).to(device)
        assert layer(torch.ones(3, 64, dtype=torch.bfloat16, device=device)).isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("binary", "target"),
    [
        (each, target)
        for target in ("80", "100a", "103a", "120a")
        for each in binaries.all_for(target)
    ],
    ids=str,
)
def test_every_binary_builds_without_spills(binary, target):
    """test_sm90_machine_code.py has Hopper's."""
    assert_clean(binary.path(target).with_name("build.log").read_text(), target)
