"""Compiles a CUDA source to PTX and host code, and links that against the emulator's core."""

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from nvfp4_dual_gemm import _jit, _paths
from nvfp4_dual_gemm.emulator import cache, ninja
from nvfp4_dual_gemm.emulator.ninja import Step
from nvfp4_dual_gemm.emulator.source import Source, include_flag

_HERE = Path(__file__).resolve().parent
CORE = _HERE / "core"
INCLUDE = _HERE / "include"

HOST_FLAGS = ("-fPIC", "-fvisibility=hidden")
_CORE_FLAGS = ("-std=c++17", *HOST_FLAGS, "-ffp-contract=off")
# Most of the run time goes to these files, and most of the compile time to the others.
_HOT = ("isa/mma_math.cpp", "isa/numbers.cpp", "isa/warp_mma_math.cpp", "machine/view.cpp")
_HOT_FLAGS = ("-O3", "-fno-trapping-math", "-fno-math-errno")
WRAP_FLAGS = ("-Wl,--wrap=abort,--wrap=exit,--wrap=__assert_fail",)  # See core/host/session.cpp.
# The source's CUDA calls bind to the core's stand-ins, whatever libcudart torch has loaded.
_LINK_FLAGS = ("-shared", "-pthread", "-Wl,-Bsymbolic,-z,defs", *WRAP_FLAGS)


def library(source: Source) -> Path:
    """The shared library that holds `source` and the core."""
    file, host = source.file, f"-Xcompiler={','.join(HOST_FLAGS)}"
    command = [nvcc(), *source.flags(), include_flag(INCLUDE), host, "-x", "cu", "-c", file]
    archives = [] if source.path is None else [_adapter(_jit.cache_root())]
    steps = [
        Step("source.o", [*command, "-o", "source.o"], f"compile {file}"),
        link_step(
            ["source.o", *archives],
            ["-Wl,-u,emulator_entry"],
            f"link {file}, which must define dual_gemm_entry and make only CUDA calls that the "
            "emulator stands in for",
        ),
    ]
    # ninja would miss that the source was replaced by an older file.
    identity = {"identity": f"{cache.digest(file.read_bytes())} {toolkit()[1]}"}
    return ninja.build("source", steps, identity) / "kernel.so"


def ptx(source: Source) -> str:
    found = re.search(rb"\.version \d[^\0]*", library(source).with_name("source.o").read_bytes())
    return found[0].decode() if found else ""


def link_step(objects: Sequence[str], flags: Sequence[object], purpose: str) -> Step:
    """Makes kernel.so of `objects` and the core."""
    inputs = [*objects, *_core(_jit.cache_root())]
    command = [compiler(), *inputs, *_LINK_FLAGS, *flags, "-o", "kernel.so"]
    return Step("kernel.so", command, purpose, inputs)


def compiler() -> str:
    return os.environ.get("CXX", "g++")


@functools.cache
def toolkit() -> tuple[Path, str]:
    return _jit.toolkit()


def nvcc() -> Path:
    return (toolkit()[0] / "bin/nvcc").resolve()


def cuda_include() -> Path:
    return nvcc().parents[1] / "include"


@functools.cache
def _core(cache_root: Path) -> list[str]:
    """Compiles the core in a few large units, since most of a small one's time goes to headers."""
    units: dict[str, str] = {}
    for path in sorted(CORE.rglob("*.cpp")):
        file = str(path.relative_to(CORE))
        unit = "hot" if file in _HOT else "isa" if file.startswith("isa/") else "rest"
        units[unit] = units.get(unit, "") + f'#include "{file}"\n'
    common = [compiler(), *_CORE_FLAGS, *(f"-I{each}" for each in (CORE, INCLUDE, cuda_include()))]
    hot = [*_HOT_FLAGS, *_vector_flags()]
    steps = [
        Step(
            f"{unit}.o",
            [*common, *(hot if unit == "hot" else ["-O1"]), "-c", f"{unit}.cpp", "-o", f"{unit}.o"],
            "compile its core",
        )
        for unit in units
    ]
    folder = ninja.build("core", steps, {f"{unit}.cpp": text for unit, text in units.items()})
    return [f"../{folder.name}/{step.output}" for step in steps]


@functools.cache
def _adapter(cache_root: Path) -> str:
    """entries/theirs.cpp as an archive, which the linker opens only if it lacks emulator_entry."""
    includes = [f"-I{each}" for each in (INCLUDE, _paths.CSRC, cuda_include())]
    command = [compiler(), *_CORE_FLAGS, *includes, "-c", _HERE / "entries/theirs.cpp"]
    steps = [
        Step("theirs.o", [*command, "-o", "theirs.o"], "compile its entry"),
        Step("theirs.a", ["ar", "rcs", "theirs.a", "theirs.o"], "archive its entry", ["theirs.o"]),
    ]
    return f"../{ninja.build('entry', steps).name}/theirs.a"


def _vector_flags() -> list[str]:
    cpu = Path("/proc/cpuinfo")
    return ["-mavx2"] if cpu.exists() and " avx2" in cpu.read_text() else []
