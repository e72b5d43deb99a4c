"""Builds from csrc/, with the same builder that submission.py carries."""

from collections.abc import Sequence
from pathlib import Path

import torch

from nvfp4_dual_gemm import _jit, _paths, _sources

_LINK_FLAGS = ("-shared", "-Xcompiler=-fPIC", "-cudart=static", "-Xlinker=--exclude-libs=ALL")


def cuda_home() -> Path:
    """A CUDA toolkit for every target. Raises a RuntimeError that says what to do if none is."""
    return _jit.toolkit()[0]


def nvcc() -> Path:
    return (cuda_home() / "bin/nvcc").resolve()


def target(device: torch.device | None = None) -> str:
    """What to build for `device`, such as 90a."""
    return _jit.targets(device)[0]


def build_contest(target: str) -> Path:
    """What submission.py builds, but from csrc/ as it is now."""
    sources = _sources.gather([_sources.CONTEST_LAUNCHER, _sources.CONTEST_KERNELS])
    return _jit.build(target, sources, _sources.CONTEST_LAUNCHER, [_sources.CONTEST_KERNELS])


def binary(label: str, file: str, target: str, defines: Sequence[str] = ()) -> Path:
    """A file of csrc/ as a shared library: from the wheel, or from the cache, or built now.

    It holds its own CUDA runtime and is not linked to torch, so its name rests on the source and
    the flags alone, and finding it takes no compiler. A build leaves its build.log beside it.
    """
    sources = _sources.gather([file])
    flags = [*_jit.nvcc_flags(target), *(f"-D{define}" for define in defines), *_LINK_FLAGS]
    name = _jit.name_for(f"{label}_{target}", sources, flags)
    if _jit.is_whole(packed := _paths.PREBUILT / f"{name}.so"):
        return packed

    def command(cuda: Path, _folder: Path) -> list[str]:
        runtime = f'-L"{cuda / "lib"}"'  # Where pip's toolkit has it, and nvcc does not look.
        return [str((cuda / "bin/nvcc").resolve()), *flags, runtime, file, "-o", f"{name}.so"]

    return _jit.cached(name, target, sources, command)
