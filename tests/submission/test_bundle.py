"""submission.py holds today's csrc/, and keeps the leaderboard's rules for a file."""

import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

import submission
from nvfp4_dual_gemm import _paths, _sources
from nvfp4_dual_gemm._commands import bundle, main
from nvfp4_dual_gemm._sources import CONTEST_KERNELS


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


def preprocessed(folder, arch, root):
    """A build's tokens and their files, by the preprocessor and not by our own walker."""
    for file in folder.rglob("*.*"):
        file.write_text(re.sub(r"#include <.*>", "", file.read_text()))
    command = ["c++", "-xc++", "-E", "-nostdinc", "-I.", f"-DNVFP4_ARCH={arch}", root]
    command += ["-D__CUDACC_VER_MAJOR__=13", f"-D__CUDA_ARCH__={arch}0"]
    text = subprocess.check_output(command, cwd=folder, text=True)
    files = {file.removeprefix("./") for file in re.findall(r'(?m)^# \d+ "([^<"]+)"', text)}
    lines = (line for line in text.splitlines() if not line.startswith("# "))
    return Counter(token for line in lines for token in re.findall(r'"[^"]*"|\w+|\S', line)), files


def unpacked(sources, folder):
    for file, text in sources.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(text)
    return folder


@pytest.mark.parametrize("arch", [90, 100])
def test_it_holds_the_contests_code_and_none_of_the_librarys(copy, arch):
    folder = unpacked(submission.SOURCES, copy / "bundle")
    ours, files = preprocessed(copy / "csrc", arch, CONTEST_KERNELS)
    bundled, _ = preprocessed(folder, arch, CONTEST_KERNELS)
    assert set(ours - bundled) <= {"namespace", "nvfp4", "ptx", "sm90", "portable", *":{}"}
    assert not bundled - ours
    assert not [file for file in files if re.search("library|scaled|routed|16bit|linear", file)]


def comments(text):
    return re.findall(r"//.*", text)


def test_the_blackwell_kernel_comes_first_with_all_its_comments():
    assert _paths.BUILDER.read_text() in _paths.SUBMISSION.read_text()
    assert next(iter(submission.SOURCES)) == "kernels/sm100/kernel.cuh"
    for file in _sources.gather([CONTEST_KERNELS]):
        if "sm100/" in file or "tcgen05" in file:
            assert comments(submission.SOURCES[file]) == comments((_paths.CSRC / file).read_text())


def test_no_comment_is_cut():
    """A file has all of its comments, or none but the names of the files that it joins."""
    for file, text in submission.SOURCES.items():
        if comments(text) != comments((_paths.CSRC / file).read_text()):
            assert all((_paths.CSRC / comment[3:]).is_file() for comment in comments(text)), file


def test_the_file_for_a_b200_alone(tmp_path, monkeypatch, capsys):
    file = tmp_path / "b200.py"
    assert main(["bundle", "--target", "100a", "--output", str(file)]) == 0
    assert file.stat().st_size <= 105_000
    alone = _paths.import_file(file, "alone")
    for name, text in alone.SOURCES.items():
        assert text == "\n" + (_paths.CSRC / name).read_text()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("NVFP4_TARGET", "")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    with pytest.raises(RuntimeError, match=r"needs compute capability 10\.0, but"):
        alone.targets()
    if torch.version.cuda:
        assert main(["check", "--emulate", str(file), "--shape", "129x136x320x2"]) == 0


def test_the_file_for_geforce_alone(tmp_path, monkeypatch):
    file = tmp_path / "geforce.py"
    assert main(["bundle", "--target", "120f", "--output", str(file)]) == 0
    alone = _paths.import_file(file, "alone")
    assert next(iter(alone.SOURCES)) == "kernels/sm120/kernel.cuh"
    assert "sm120" not in "".join(submission.SOURCES.values())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("NVFP4_TARGET", "")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0 12.1")
    assert alone.targets() == ["120f"]


@pytest.mark.slow
@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_the_file_for_geforce_runs_in_the_emulator(tmp_path):
    file = str(tmp_path / "geforce.py")
    assert main(["bundle", "--target", "120f", "--output", file]) == 0
    assert main(["check", "--emulate", "--target", "120f", file, "--shape", "257x520x1088x2"]) == 0


def test_a_target_never_replaces_the_file_for_any_gpu(copy, capsys):
    before = _paths.SUBMISSION.read_bytes()
    assert main(["bundle", "--target", "100a"]) == 1
    assert "needs an --output" in capsys.readouterr().err
    assert _paths.SUBMISSION.read_bytes() == before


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
    prepend(copy / "csrc/epilogues/silu.cuh", r"// A comment with \n in it.")
    assert main(["bundle", "--check"]) == 1
    assert "is stale" in capsys.readouterr().err and _paths.SUBMISSION.read_text() == before
    assert main(["bundle"]) == main(["bundle", "--check"]) == 0
    rewritten = _paths.import_file(_paths.SUBMISSION, "rewritten")
    assert r"// A comment with \n in it." in rewritten.SOURCES["epilogues/silu.cuh"]


@pytest.mark.parametrize(
    ("file", "line", "words"),
    [
        (
            "csrc/ops/contest/sm90_table.h",
            "// As upSTREAM.",
            "contest/sm90_table.h:2: the leaderboard rejects",
        ),
        ("_jit.py", "# stream", "_jit.py:2: the leaderboard rejects"),
        ("submission.py", "# stream", "submission.py:2: the leaderboard rejects"),
        (
            "csrc/ops/contest/any_gpu.cu",
            "// 3 \N{MICRO SIGN}s",
            "any_gpu.cu:2: the leaderboard takes only ASCII",
        ),
        ("csrc/ops/contest/any_gpu.cu", '// """', "any_gpu.cu:2: three quotes"),
        (
            "csrc/ops/contest/any_gpu.cu",
            '#include "lost.h"',
            "any_gpu.cu includes lost.h, which is not in",
        ),
        ("csrc/ops/contest/any_gpu.cu", ";" * bundle.MAX_BYTES, "must fit 160000 bytes"),
    ],
    ids=["word", "word_in_builder", "word_in_python", "ascii", "quotes", "include", "size"],
)
def test_refusal(copy, capsys, file, line, words):
    prepend(copy / file, line)
    before = _paths.SUBMISSION.read_bytes()
    assert main(["bundle"]) == 1
    assert words in capsys.readouterr().err and _paths.SUBMISSION.read_bytes() == before
