"""`check` and `cost`, on files that misbehave and on sizes that do not fit."""

import resource
import subprocess
import sys

import pytest

from nvfp4_dual_gemm._commands import main


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("import sys; sys.exit(0)", "ended the process with status 0"),
        ("import os\ndef custom_kernel(data): os._exit(0)", "ended the process with status 0"),
        ("import ctypes\ndef custom_kernel(data): ctypes.string_at(8)", "Segmentation fault"),
    ],
    ids=["exits_at_import", "exits_in_the_kernel", "crashes"],
)
def test_a_file_that_ends_the_process_fails(tmp_path, capfd, text, words):
    (tmp_path / "theirs.py").write_text(text)
    assert main(["check", "--shape", "8x8x64", str(tmp_path / "theirs.py")]) == 1
    assert words in capfd.readouterr().err


@pytest.mark.parametrize(
    "line",
    [
        "cost --shape 1000000x1000000x1024",
        "check --emulate --shape 8x8x64 --shape 1000000x1000000x64000",
        f"check --emulate --shape 0x0x{64 * 10**18}",
    ],
)
def test_a_shape_past_the_machine_is_refused_before_any_work(capsys, line):
    assert main(line.split()) == 1
    printed = capsys.readouterr()
    assert "MiB of memory, but this process has" in printed.err and not printed.out


def test_a_file_and_a_source_together_are_bad_usage(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "--emulate", __file__, "--source", __file__])
    assert "give one" in capsys.readouterr().err


def test_a_limit_on_addresses_counts():
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (12 << 30, 12 << 30))

    command = [sys.executable, "-m", "nvfp4_dual_gemm", "cost", "--shape", "60000x50000x64"]
    child = subprocess.run(command, preexec_fn=limit, capture_output=True, text=True)
    assert child.returncode == 1 and "needs about 11,458 MiB" in child.stderr, child.stderr
