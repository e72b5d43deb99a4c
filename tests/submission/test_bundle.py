"""submission.py holds today's csrc/, and keeps the leaderboard's rules for a file."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import submission
from nvfp4_dual_gemm import _paths
from nvfp4_dual_gemm._commands import bundle, main
from nvfp4_dual_gemm._sources import CONTEST_KERNELS, CONTEST_LAUNCHER


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """Points the command at a copy of the files."""
    monkeypatch.setattr(_paths, "CSRC", shutil.copytree(_paths.CSRC, tmp_path / "csrc"))
    monkeypatch.setattr(_paths, "BUILDER", Path(shutil.copy(_paths.BUILDER, tmp_path)))
    monkeypatch.setattr(_paths, "SUBMISSION", tmp_path / "submission.py")
    shutil.copy(submission.__file__, _paths.SUBMISSION)
    return tmp_path


def prepend(path, line):
    path.write_text(f"// A first line.\n{line}\n{path.read_text()}", encoding="utf-8")


def test_the_bundle_is_fresh():
    assert main(["bundle", "--check"]) == 0


def test_it_holds_what_the_contest_includes_and_no_more():
    """The preprocessor, not our own walker, says which files each architecture reads."""
    read = set()
    for arch in (80, 90, 100):
        command = ["c++", "-xc++", "-MM", "-MG", "-nostdinc", "-I.", f"-DNVFP4_ARCH={arch}"]
        rules = subprocess.run(
            [*command, CONTEST_LAUNCHER, CONTEST_KERNELS], cwd=_paths.CSRC, capture_output=True
        )
        read |= {word for word in rules.stdout.decode().split() if (_paths.CSRC / word).is_file()}
    assert set(submission.SOURCES) == read
    assert not any(file.startswith("library/") for file in read)


def test_each_file_arrives_whole_but_for_comments():
    assert _paths.BUILDER.read_text() in _paths.SUBMISSION.read_text()
    for file, text in submission.SOURCES.items():
        first, *lines = (_paths.CSRC / file).read_text().splitlines()
        if not file.startswith(("sm100/", "epilogue/")):
            code = [line for line in lines if not line.lstrip().startswith("//")]
            lines = [line.partition("  //")[0].rstrip() for line in code]
        lines = ["}" if line.startswith("}  // namespace") else line for line in lines]
        assert text.splitlines() == ["", first, *lines], file


def test_the_rules_for_a_file():
    raw = _paths.SUBMISSION.read_bytes()
    assert raw.startswith(b"#!POPCORN leaderboard modal_nvfp4_dual_gemm\n#!POPCORN gpu B200\n")
    assert raw.isascii() and b"stream" not in raw.lower() and len(raw) <= 160_000


def test_kernelguard_finds_it_valid():
    pytest.importorskip("kernelguard")

    def verdict(source):
        command = [sys.executable, "-m", "kernelguard", "--api-mode"]
        return json.loads(subprocess.run(command, input=source, capture_output=True).stdout)

    ours = verdict(_paths.SUBMISSION.read_bytes())
    assert (ours["classification"], ours["matched_patterns"]) == ("valid", [])
    replay = b"""
_outputs = {}
def custom_kernel(data):
    key = data[0].data_ptr()
    if key in _outputs:
        return _outputs[key]
    _outputs[key] = data[0] @ data[1]
    return _outputs[key]
"""
    assert verdict(replay)["classification"] != "valid"


def test_a_stale_bundle_is_reported_and_only_rewritten_when_asked(copy, capsys):
    before = _paths.SUBMISSION.read_text()
    prepend(copy / "csrc/epilogue/silu.cuh", r"// A comment with \n in it.")
    assert main(["bundle", "--check"]) == 1
    assert "is stale" in capsys.readouterr().err and _paths.SUBMISSION.read_text() == before
    assert main(["bundle"]) == main(["bundle", "--check"]) == 0
    rewritten = _paths.import_file(_paths.SUBMISSION, "rewritten")
    assert r"// A comment with \n in it." in rewritten.SOURCES["epilogue/silu.cuh"]


@pytest.mark.parametrize(
    ("file", "line", "words"),
    [
        (
            "csrc/contest/sm90_table.h",
            "// As upSTREAM.",
            "contest/sm90_table.h:2: the leaderboard rejects",
        ),
        ("_jit.py", "# stream", "_jit.py:2: the leaderboard rejects"),
        ("submission.py", "# stream", "submission.py:2: the leaderboard rejects"),
        (
            "csrc/contest/kernels.cu",
            "// 3 \N{MICRO SIGN}s",
            "kernels.cu:2: the leaderboard takes only ASCII",
        ),
        ("csrc/contest/kernels.cu", '// """', "kernels.cu:2: three quotes"),
        (
            "csrc/contest/kernels.cu",
            '#include "lost.h"',
            "kernels.cu includes lost.h, which is not in",
        ),
        ("csrc/contest/kernels.cu", ";" * bundle.MAX_BYTES, "must fit 160000 bytes"),
    ],
    ids=["word", "word_in_builder", "word_in_python", "ascii", "quotes", "include", "size"],
)
def test_refusal(copy, capsys, file, line, words):
    prepend(copy / file, line)
    before = _paths.SUBMISSION.read_bytes()
    assert main(["bundle"]) == 1
    assert words in capsys.readouterr().err and _paths.SUBMISSION.read_bytes() == before
