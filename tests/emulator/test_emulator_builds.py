"""Sources as people save them, and caches as they find them."""

import errno
import fcntl
import shutil

import pytest

import cases
from nvfp4_dual_gemm import _jit, emulator
from nvfp4_dual_gemm.emulator import build, cache
from nvfp4_dual_gemm.emulator.source import Source

FILL = """#include "value.h"
__global__ void fill(short* c) { c[threadIdx.x] = kValue + EXTRA; }
extern "C" void dual_gemm_entry(void*, void*, void*, void*, void*, void*, short* c, int, int, int) {
  fill<<<1, 32>>>(c);
}
"""
FLAGS = "// Flags: -I inc -DEXTRA=0x200\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    (folder / "inc").mkdir()
    (folder / "inc/value.h").write_text("constexpr short kValue = 0x4000;")
    (folder / "fill.cu").write_text(FLAGS + FILL)
    return folder


def first_output(source):
    return emulator.custom_kernel(cases.random_data(8, 8, 64), source)[0, 0].item()


def test_a_source_saved_on_windows(folder):
    (folder / "notepad.cu").write_text(FLAGS + FILL, encoding="utf-8-sig", newline="\r\n")
    assert first_output(folder / "notepad.cu") == 3


@pytest.mark.parametrize(
    ("flags", "encoding", "words"),
    [(FLAGS, "utf-16", "must be saved as UTF-8"), ("// Flags: -I bob's\n", "utf-8", "apostrophe")],
)
def test_a_source_that_cannot_be_read_names_the_cause(folder, flags, encoding, words):
    (folder / "odd.cu").write_text(flags + FILL, encoding=encoding)
    with pytest.raises(RuntimeError, match=words):
        first_output(folder / "odd.cu")


@pytest.mark.parametrize("name", ["kernel.so", "source.o"])
def test_a_damaged_product_is_made_again(folder, name):
    source = Source(folder / "fill.cu")
    product = build.library(source).with_name(name)
    whole = product.read_bytes()
    for damaged in [whole[: len(whole) // 2], b"", None][: 3 if name == "kernel.so" else 1]:
        product.unlink() if damaged is None else product.write_bytes(damaged)
        assert first_output(source.file) == 3
        assert product.stat().st_size == len(whole)


def test_nothing_is_made_again_without_a_cause(folder):
    source = Source(folder / "fill.cu")
    made = build.library(source).stat().st_mtime_ns
    assert build.library(source).stat().st_mtime_ns == made


def test_a_cache_with_an_awkward_path(folder, tmp_path, monkeypatch):
    build.library(Source(folder / "fill.cu"))
    usual = _jit.cache_root() / "emulator"
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "Bob's, old"))
    for built in (
        script.parent for script in usual.glob("core-*/build.ninja")
    ):  # It takes long to compile.
        shutil.copytree(built, _jit.cache_root() / "emulator" / built.name)
    assert first_output(folder / "fill.cu") == 3


def test_a_cache_that_cannot_be_locked_names_the_way_out(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with (
        pytest.raises(RuntimeError, match=r"No locks.* Set TORCH_EXTENSIONS_DIR"),
        cache.folder("locked", {}),
    ):
        pass
