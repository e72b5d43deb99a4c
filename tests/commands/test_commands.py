"""The commands, as far as they go without a GPU."""

import json
import sys

import pytest
import torch

import cases
import reference
from nvfp4_dual_gemm._commands import bench, floor, main, peers
from nvfp4_dual_gemm._commands.shapes import RANKED, TESTED, Shape

RIGHT = """
from reference import ref_kernel
from task import input_t, output_t

def custom_kernel(data: input_t) -> output_t:
    c = data[9].copy_(ref_kernel(data))
"""


@pytest.fixture
def check_file(tmp_path, monkeypatch, capsys):
    """Runs `check` on a submission with this text; returns the status and all that it printed."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setitem(sys.modules, "submission", None)

    def check_file(text):
        (tmp_path / "theirs.py").write_text(text)
        shapes = ["--shape", "33x72x128x2", "--shape", "8x8x64"]
        return main(["check", *shapes, str(tmp_path / "theirs.py")]), "".join(capsys.readouterr())

    return check_file


def test_check_passes_a_right_file(check_file):
    status, output = check_file(RIGHT + "    return c")
    assert status == 0 and "[ 1/2] 33x72x128x2" in output and "2 of 2 shapes pass" in output


def test_check_shows_each_warning_once(check_file):
    status, output = check_file(RIGHT + "    import warnings; warnings.warn('odd'); return c")
    assert status == 0 and output.count("warning: odd\n") == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (RIGHT + "    c[32:, 5, -1] = 99; return c", ["c[32, 5, 1] is 99, not", "1 of 2 shapes"]),
        (RIGHT, ["the output must be a tensor, but is NoneType"]),
        ("def custom_kernel(data): return data[9]", ["4752 of 4752 outputs are wrong"]),
        ("def custom_kernel(d): d[3].fill_(0); return d[9].zero_()", ["0 of 2 shapes"]),
        ("def custom_kernel(data): raise RuntimeError('no')", ["FAILED", "error: no"]),
        ("", ["theirs.py defines no function custom_kernel"]),
    ],
    ids=["one_wrong", "returns_nothing", "idle", "alters_its_input", "raises", "empty"],
)
def test_check_fails_a_wrong_file(check_file, text, words):
    status, output = check_file(text)
    assert status == 1 and all(each in output for each in words), output


def test_check_emulates_our_kernel(capsys):
    assert main(["check", "--emulate", "--shape", "33x72x128x2"]) == 0
    assert "1 of 1 shapes pass on the Blackwell emulator" in capsys.readouterr().out
    assert main(["check", "--emulate", "--shape", "8x12x64"]) == 1
    assert "b1 must have N a multiple of 8" in capsys.readouterr().err


def test_check_and_cost_emulate_the_source_that_they_are_given(tmp_path, capsys):
    (tmp_path / "idle.cu").write_text("""
        __global__ void idle() {}
        extern "C" void dual_gemm_entry(void*, void*, void*, void*, void*, void*, void*, int m, int,
                                        int) { idle<<<m, 32>>>(); }""")
    arguments = ["--source", str(tmp_path / "idle.cu"), "--shape", "3x8x64"]
    assert main(["check", "--emulate", "--lenient", *arguments]) == 1
    assert "24 of 24 outputs are wrong" in capsys.readouterr().out
    assert main(["cost", "--json", *arguments]) == 0
    assert json.loads(capsys.readouterr().out)["ctas"] == 3


def test_cost_prints_the_counts(capsys):
    assert main(["cost", "--shape", "256x128x256", "--json"]) == 0
    counts = json.loads(capsys.readouterr().out)
    assert all(counts[key] > 0 for key in ("ctas", "smem_fill_bytes", "mma_cycles"))
    assert main(["cost", "--shape", "256x128x256"]) == 0
    text = capsys.readouterr().out
    assert "not timed" in text and all(key in text for key in counts)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "required: command"),
        ("check --shape 256x512", "must be MxNxK or MxNxKxL"),
        ("check --shape 8x8x100", "K must be a multiple of 64, but is 100"),
        ("check absent.py", "there is no file absent.py"),
        ("check --lenient", "need --emulate"),
        (f"check --emulate {__file__}", "use --source"),
        ("bench --shape 0x8x64", "no size of 0"),
        ("tune --shape 8x8x64x2", "must have L = 1"),
        ("cost", "required: --shape"),
    ],
)
def test_bad_usage(capsys, arguments, words):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split(maxsplit=2))
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("command", ["bench", "tune"])
def test_timing_needs_a_gpu(monkeypatch, capsys, command):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main([command]) == 1
    assert f"{command} needs a GPU" in capsys.readouterr().err


def test_the_contest_has_13_shapes():
    assert len({*TESTED, *RANKED}) == 13


def test_the_floor_is_the_slower_of_arithmetic_and_memory():
    rates = floor.rates_of("NVIDIA H200")
    assert rates.floor_us(Shape(512, 4096, 7168)) == pytest.approx(60.8, abs=0.01)
    assert rates.floor_us(Shape(1, 4096, 7168)) == pytest.approx(6.88, abs=0.01)
    assert (
        floor.rates_of("NVIDIA H100 PCIe").tflops < floor.rates_of("NVIDIA H100 80GB HBM3").tflops
    )
    assert floor.rates_of("NVIDIA H20") is None


def test_a_peer_that_fails_on_one_shape_keeps_its_other_cells_but_has_no_mean():
    def row(shape, us, failures):
        extras = {"timings": {"submission": {"host_us": 7.0}}, "failures": failures}
        return {"shape": shape, **bench._summary(us, tflops=800 / us["submission"]), **extras}

    rows = [
        row("first", {"submission": 2.0, "dense": 4.0, "humming": 8.0}, {}),
        row("second", {"submission": 8.0, "dense": 1.0}, {"humming": "it broke"}),
    ]
    report = {"gpu": "GPU", "torch": "2", "cuda": "13", "references": {"dense": "", "humming": ""}}
    lines = bench.as_table(report | {"shapes": rows, "geomean": bench.geomean(rows)}).splitlines()
    assert [" ".join(line.split()) for line in lines[4:7]] == [
        "first 2.0 400 4.0 (0.50x) 8.0 (0.25x)",
        "second 8.0 100 1.0 (8.00x) -",
        "geomean 4.0 200 2.0 (2.00x) -",
    ]
    assert lines[-1] == "humming failed on second: it broke"


@pytest.mark.parametrize("l", [1, 2])
def test_the_dense_baseline_computes_both_products(l):
    data = cases.random_data(16, 24, 64, l)
    assert len(peers.Peer("dense", "", peers._dense).checked_calls([data])) == 1
    swapped = peers.Peer("swapped", "", lambda d: peers._dense([d[0], d[2], d[1], *d[3:]]))
    with pytest.raises(RuntimeError, match="relative error"):
        swapped.checked_calls([data])


def test_scaled_mm_accepts_the_layout_that_it_is_given():
    call, _ = peers._scaled_mm(
        [x.to("meta") for x in reference.generate_input(130, 256, 128, 1, 0)]
    )
    assert [product.shape for product in call()] == [(130, 256)] * 2
