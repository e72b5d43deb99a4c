"""The commands that need a GPU."""

import json
import shutil
import sys
from functools import partial

import pytest
import torch

from nvfp4_dual_gemm import _build, _jit, _paths
from nvfp4_dual_gemm._bench import layers, peers, table
from nvfp4_dual_gemm._bench.shapes import RANKED, Shape
from nvfp4_dual_gemm._commands import main, tune

pytestmark = pytest.mark.gpu


def test_check(capsys):
    assert main(["check", "--shape", "256x512x256", "--shape", "33x72x192x2"]) == 0
    assert f"2 of 2 shapes pass on {torch.cuda.get_device_name()}" in capsys.readouterr().out


def test_bench_outlives_a_wrong_peer(monkeypatch, capsys):
    def zeros(data):
        return lambda: torch.zeros(256, 512, device="cuda"), lambda c: c

    monkeypatch.setitem(sys.modules, "humming", None)  # It compiles long.
    rivals = peers.available([])
    rivals.append(peers.Peer("zeros", "wrong", partial(peers.checked_calls, zeros)))
    monkeypatch.setattr(peers, "available", lambda shapes: rivals)
    assert main(["bench", "--json", "--suite", "models", "--shape", "256x512x256"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["shapes"]
    assert row["failures"] == {"zeros": "RuntimeError: its result has a relative error of 1"}
    assert row["ratios"]["dense"] == row["us"]["submission"] / row["us"]["dense"]
    assert set(row["timings"]) >= {"submission", "dense", "read"}


def test_bench_times_no_kernel_that_writes_nothing(tmp_path, capfd):
    (tmp_path / "idle.py").write_text("def custom_kernel(data): return data[9]")
    assert main(["bench", "--shape", "256x512x256", str(tmp_path / "idle.py")]) == 1
    output = capfd.readouterr()
    assert "wrong result on 256x512x256" in output.err and not output.out


@pytest.mark.parametrize("suite", ["mlp", "experts"])
def test_bench_times_whole_layers(monkeypatch, capsys, suite):
    monkeypatch.setitem(sys.modules, "humming", None)  # It compiles long.
    monkeypatch.setattr(layers, "MLPS", [layers.Layer(128, 256)])
    monkeypatch.setattr(layers, "EXPERT_LAYERS", [layers.Layer(128, 256, 8, 2)])
    monkeypatch.setattr(layers, "MLP_TOKENS", [5])
    monkeypatch.setattr(layers, "EXPERT_TOKENS", [5])
    assert main(["bench", "--json", "--suite", suite]) == 0
    (row,) = json.loads(capsys.readouterr().out)["shapes"]
    assert row["shape"].startswith("5x128x256") and "library" in row["timings"]
    assert "bf16" in row["timings"] or torch.cuda.get_device_capability() != (9, 0), row["failures"]


def test_bench_times_chains_and_fp8(monkeypatch, capsys):
    from nvfp4_dual_gemm._bench import chain

    monkeypatch.setattr(chain, "MODELS", {"small": chain.Model(1024, 1024, 256, 4096)})
    monkeypatch.setattr(layers, "MLPS", [layers.Layer(2048, 2048)])
    monkeypatch.setattr(layers, "EXPERT_LAYERS", [layers.Layer(128, 256, 8, 2)])
    monkeypatch.setattr(layers, "FP8_TOKENS", [1024])
    for suite, rows, peer in (("chain", 3, "bf16"), ("fp8", 2, "16-bit")):
        assert main(["bench", "--json", "--suite", suite]) == 0
        shapes = json.loads(capsys.readouterr().out)["shapes"]
        assert len(shapes) == rows and all(peer in row["ratios"] for row in shapes)


def test_tune_writes_the_table_of_this_gpu(monkeypatch, tmp_path):
    if (arch := _jit.arch(_build.target())) == 80:
        pytest.skip("the portable kernel has no table")
    monkeypatch.setattr(_paths, "CSRC", shutil.copytree(_paths.CSRC, tmp_path / "csrc"))
    path = table.path_for(arch)
    before = table.parse(path.read_text())
    config = before[RANKED[0]].config
    whole = tune.tune  # One config shows as much as all of them, and sooner.
    monkeypatch.setattr(tune, "tune", lambda p, s, _, *rest: whole(p, s, [config], *rest))
    assert main(["tune", "--shape", "256x512x1024"]) == 0
    timed = table.Row(config, f"Timed on {torch.cuda.get_device_name()}.")
    assert table.parse(path.read_text()) == before | {Shape(256, 512, 1024): timed}
