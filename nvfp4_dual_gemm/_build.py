"""Builds from csrc/, with the same builder that submission.py carries."""

from collections.abc import Sequence
from pathlib import Path

import torch

from nvfp4_dual_gemm import _jit, _sources


def cuda_home() -> Path:
    """A CUDA toolkit for every target. Raises a RuntimeError that says what to do if none is."""
    return _jit.toolkit()[0]


def nvcc() -> Path:
    return (cuda_home() / "bin/nvcc").resolve()


def target(device: torch.device | None = None) -> str:
    """What to build for `device`, such as 90a."""
    return _jit.targets(device)[0]


def build(
    launcher: str | None, kernels: Sequence[str], target: str, defines: Sequence[str] = ()
) -> Path:
    """`_jit.build` of files named relative to csrc/. The compilers' output is build.log, beside it.

    With no launcher the result is a torch-free unit, and with no kernels a launcher alone.
    """
    sources = _sources.gather([launcher, *kernels] if launcher else kernels)
    return _jit.build(target, sources, launcher, kernels, defines)


def build_contest(target: str) -> Path:
    """What submission.py builds, but from csrc/ as it is now."""
    return build(_sources.CONTEST_LAUNCHER, [_sources.CONTEST_KERNELS], target)
