"""`bench`, as far as it goes without a GPU."""

import json
from types import SimpleNamespace

import pytest
import torch

import cases
import reference
from nvfp4_dual_gemm._bench import floor, operation, peers, report, timing
from nvfp4_dual_gemm._bench.shapes import MODELS, RANKED, TESTED, Shape
from nvfp4_dual_gemm._commands import main


@pytest.fixture
def gpu(monkeypatch):
    """What the planning of a run asks of a GPU: 80 GiB, of which 60 MiB are L2."""
    answers = {
        "is_available": True,
        "get_device_name": "GPU",
        "current_device": 0,
        "mem_get_info": (80 << 30, 80 << 30),
        "get_device_properties": SimpleNamespace(L2_cache_size=60 << 20),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)


def row(shape, failures=(), **us):
    timings = {name: timing.Timing(time, time, time, 7.0) for name, time in us.items()}
    return report.row(str(shape), 800e6, timing.CONTEST, timings, None, dict(failures))


@pytest.mark.parametrize("command", ["bench", "tune"])
def test_timing_needs_a_gpu(monkeypatch, capsys, command):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main([command]) == 1
    assert f"{command} needs a GPU" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["bench", "tune"])
@pytest.mark.parametrize("shape", ["100000x100000x64000", "1x8x64000000000", f"{10**20}x8x64"])
def test_a_size_past_the_gpu_is_refused_before_any_build(gpu, monkeypatch, capsys, command, shape):
    monkeypatch.setenv("CUDA_HOME", "/absent")
    assert main([command, "--shape", "8x8x64", "--shape", shape]) == 1
    message = capsys.readouterr().err
    assert f"{shape} would need about" in message and "but 80.0 GiB is free" in message


def test_the_suites_fit(gpu):
    assert len({*TESTED, *RANKED}) == 13 and len(set(MODELS)) == 5 * 11 + 1
    timing.require_room([*TESTED, *RANKED, *MODELS])


def test_the_brief_method_never_finds_an_input_in_l2(gpu):
    for shape in MODELS:
        method = timing.brief_method_for(shape)
        between = (method.inputs - 1) * shape.bytes_read
        assert method.inputs == method.calls or between >= 240 << 20, shape


def test_the_floor_is_the_slower_of_arithmetic_and_memory():
    rates = floor.rates_of("NVIDIA H200")
    for shape, us in (Shape(512, 4096, 7168), 60.8), (Shape(1, 4096, 7168), 6.88):
        assert rates.floor_us(shape.flops, shape.bytes_moved) == pytest.approx(us, abs=0.01)
    assert (
        floor.rates_of("NVIDIA H100 PCIe").tflops < floor.rates_of("NVIDIA H100 80GB HBM3").tflops
    )
    assert floor.rates_of("NVIDIA H20") is None


def test_a_peer_that_fails_on_one_shape_keeps_its_other_cells_but_has_no_mean(gpu):
    rows = [
        row("first", submission=2.0, dense=4.0, humming=8.0),
        row("second", {"humming": "it broke"}, submission=8.0, dense=1.0),
    ]
    lines = report.as_table(report.whole(rows, {"dense": "", "humming": ""}, "MxNxK")).splitlines()
    assert [" ".join(line.split()) for line in lines[4:7]] == [
        "first 2.0 400 4.0 (0.50x) 8.0 (0.25x)",
        "second 8.0 100 1.0 (8.00x) -",
        "geomean 4.0 200 2.0 (2.00x) -",
    ]
    assert lines[-1] == "humming failed on second: it broke"


def test_the_four_headlines():
    shapes = [Shape(m, 8, 64) for m in (1, 8, 16, 32)]
    rows = [
        row(shape, submission=8.0, read=read, humming=humming, dense=dense)
        for shape, read, humming, dense in zip(
            shapes, (8, 2, 5, 1), (9, 4, 9, 9), (20, 20, 20, 16), strict=True
        )
    ]
    assert operation.headlines(shapes, rows) == {
        "M up to 8, geomean over read": {"ratio": pytest.approx(2)},
        "M = 16, geomean over read": {"ratio": pytest.approx(1.6)},
        "Worst shape over humming": {"ratio": 2, "shape": "8x8x64"},
        "Worst shape over dense": {"ratio": 0.5, "shape": "32x8x64"},
    }


@pytest.mark.parametrize("l", [1, 2])
def test_the_dense_baseline_computes_both_products(l):
    data = cases.random_data(16, 24, 64, l)
    assert len(peers.checked_calls(peers.dense, [data])) == 1
    with pytest.raises(RuntimeError, match="relative error"):
        peers.checked_calls(lambda d: peers.dense([d[0], d[2], d[1], *d[3:]]), [data])


def test_scaled_mm_accepts_the_layout_that_it_is_given():
    call, _ = peers.scaled_mm([x.to("meta") for x in reference.generate_input(130, 256, 128, 1, 0)])
    assert [product.shape for product in call()] == [(130, 256)] * 2


def test_a_cold_build_starts_from_an_empty_cache_and_must_succeed(tmp_path, capfd):
    file = tmp_path / "theirs.py"
    file.write_text("import os; assert not os.listdir(os.environ['TORCH_EXTENSIONS_DIR'])")
    assert main(["bench", "--suite", "build", "--json", str(file)]) == 0
    assert json.loads(capfd.readouterr().out)["bytes"] == len(file.read_text())
    file.write_text("raise SystemExit(3)")
    assert main(["bench", "--suite", "build", str(file)]) == 1
    assert "theirs.py failed to build" in capfd.readouterr().err
