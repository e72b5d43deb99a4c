"""Holds each config of a binary to the CPU, on a GPU or on a stand-in for one."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .. import _build, _jit
from . import binaries, calls
from .binaries import Binary, Decision
from .entry import Launch
from .kernels import Kernels
from .launch import gpu_launch
from .trials import trials

_OWN_KERNELS = {90: "Hopper", 100: "Blackwell", 120: "GeForce"}  # By NVFP4_ARCH.
_UNNAMED = {-1: "portable mma8, unsorted", -2: "pairwise"}  # See csrc/ops/expert_layer.cuh.
_DECLINED = "config must support"  # See choose() in csrc/host/dispatch.h.


class Subject(Protocol):
    name: str
    target: str
    device: torch.device  # That of its tensors.

    def config_names(self, binary: Binary) -> list[str]: ...

    def kernels(self, config: str, decision: Decision) -> Kernels:
        """They start their outputs and workspace as NaN, and say in `decision` what they chose."""


class Outcome(NamedTuple):
    operator: str
    asked_for: str  # A config, or "" for the best.
    served_by: str | None  # None if the config declined, or the call raised.
    error: str | None


def check(subject: Subject, binary: Binary, shape: Sequence[int]) -> Iterator[Outcome]:
    """The config that the library would choose, and then every one by name."""
    names, decision = subject.config_names(binary), Decision()
    for trial in trials(binary, shape):
        for config in ("", *names):
            try:
                error = trial.mismatch(subject.kernels(config, decision), subject.device)
            except RuntimeError as raised:
                is_declined = config and _DECLINED in str(raised)
                yield Outcome(trial.operator, config, None, None if is_declined else str(raised))
            else:
                served_by = _describe(names, decision.config, subject.target)
                yield Outcome(trial.operator, config, served_by, error)


def _describe(names: Sequence[str], index: int, target: str) -> str:
    if not names:
        return "its only kernel"
    if index < 0:
        return _UNNAMED[index]
    config = names[index]
    if config.startswith("tall"):
        return config
    kernel = "portable" if config.startswith("mma") else _OWN_KERNELS[_jit.arch(target)]
    return f"{kernel} {config}"


class Gpu:
    """A real GPU as a Subject. It runs on the current stream."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.target = device, _build.target(device)
        self.name = torch.cuda.get_device_name(device)

    def config_names(self, binary: Binary) -> list[str]:
        return binaries.load(binary, self.target).nvfp4_config_names().decode().splitlines()

    def kernels(self, config: str, decision: Decision) -> Kernels:
        """torch hands out freed memory again, where another config may have left right results."""

        def note(made: Decision) -> None:
            decision.config = made.config

        def launcher(binary: Binary, device: torch.device) -> Launch:
            launch = gpu_launch(binary, device, config, note, _spoiling_allocator)

            def run(call: bytes, tensors: Sequence[Tensor | None]) -> None:
                calls.spoil_outputs(binary, tensors)
                launch(call, tensors)

            return run

        return Kernels("cuda", launcher, takes_fp8=lambda *_: True)


def _spoiling_allocator(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    return lambda: torch.full(shape, 0xFF, dtype=dtype, device=device)
