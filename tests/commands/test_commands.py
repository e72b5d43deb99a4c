"""The commands, as far as they go without a GPU."""

import json

import pytest

from nvfp4_dual_gemm._commands import main

RIGHT = """
from reference import ref_kernel
from task import input_t, output_t

def custom_kernel(data: input_t) -> output_t:
    c = data[9].copy_(ref_kernel(data))
"""


@pytest.fixture
def check_file(tmp_path, capfd):
    """Runs `check` on a submission with this text; returns the status and all that it printed."""

    def check_file(text):
        (tmp_path / "theirs.py").write_text(text)
        shapes = ["--shape", "33x72x128x2", "--shape", "8x8x64"]
        return main(["check", *shapes, str(tmp_path / "theirs.py")]), "".join(capfd.readouterr())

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
    assert main(["cost", "--shape", "256x512x1024", "--json"]) == 0
    counts = json.loads(capsys.readouterr().out)
    assert all(counts[key] > 0 for key in ("ctas", "smem_fill_bytes", "mma_cycles"))
    assert main(["cost", "--shape", "256x512x1024"]) == 0
    text = capsys.readouterr().out
    assert "not timed" in text and all(key in text for key in counts)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "required: command"),
        ("check --shape 256x512", "must be MxNxK or MxNxKxL"),
        ("check --shape 8x8x100", "K must be a multiple of 16, but is 100"),
        ("check absent.py", "there is no file absent.py"),
        ("check --lenient", "need --emulate"),
        ("bench --shape 0x8x64", "no size of 0"),
        ("bench --suite=build --shape=8x8x64", "takes no --shape"),
        ("tune --shape 8x8x64x2", "must have L = 1"),
        ("cost", "--shape --experts is required"),
    ],
)
def test_bad_usage(capsys, arguments, words):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split(maxsplit=2))
    assert words in capsys.readouterr().err
