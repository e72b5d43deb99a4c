"""The commands that need a GPU."""

import json
import shutil
from functools import partial

import pytest
import torch

from nvfp4_dual_gemm import _build, _paths
from nvfp4_dual_gemm._bench import peers, table
from nvfp4_dual_gemm._bench.shapes import Shape
from nvfp4_dual_gemm._commands import main, tune

pytestmark = pytest.mark.gpu


def test_check(capsys):
    assert main(["check", "--shape", "256x512x256", "--shape", "33x72x192x2"]) == 0
    assert f"2 of 2 shapes pass on {torch.cuda.get_device_name()}" in capsys.readouterr().out


def test_bench_outlives_a_wrong_peer(monkeypatch, capsys):
    def zeros(data):
        return lambda: torch.zeros(256, 512, device="cuda"), lambda c: c

    rivals = [peer for peer in peers.available([]) if peer.name != "humming"]  # It compiles long.
    rivals.append(peers.Peer("zeros", "wrong", partial(peers.checked_calls, zeros)))
    monkeypatch.setattr(peers, "available", lambda shapes: rivals)
    assert main(["bench", "--json", "--suite", "models", "--shape", "256x512x256"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["shapes"]
    assert row["failures"] == {"zeros": "RuntimeError: its result has a relative error of 1"}
    assert row["ratios"]["dense"] == row["us"]["submission"] / row["us"]["dense"]
    assert set(row["timings"]) >= {"submission", "dense", "read"}


def test_bench_times_no_kernel_that_writes_nothing(tmp_path, capsys):
    (tmp_path / "idle.py").write_text("def custom_kernel(data): return data[9]")
    assert main(["bench", "--shape", "256x512x256", str(tmp_path / "idle.py")]) == 1
    output = capsys.readouterr()
    assert "wrong result on 256x512x256" in output.err and not output.out


def test_tune_writes_the_table_of_this_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(_paths, "CSRC", shutil.copytree(_paths.CSRC, tmp_path / "csrc"))
    path = (
        _paths.CSRC / "contest" / ("sm90_table.h" if _build.target() == "90a" else "sm100_table.h")
    )
    before, config = (
        table.parse(path.read_text()),
        _paths.submission().operators().config_names()[0],
    )
    whole = tune.tune  # One config shows as much as all of them, and sooner.
    monkeypatch.setattr(tune, "tune", lambda p, s, configs, *rest: whole(p, s, configs[:1], *rest))
    assert main(["tune", "--shape", "128x128x64"]) == 0
    timed = table.Row(config, f"Timed on {torch.cuda.get_device_name()}.")
    assert table.parse(path.read_text()) == before | {Shape(128, 128, 64): timed}
