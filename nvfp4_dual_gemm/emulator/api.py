"""The emulator's entry points: custom_kernel for users, and the rest for tests and commands.

Where a function takes `**options`, they are the other fields of Source.
"""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from nvfp4_dual_gemm import _paths
from nvfp4_dual_gemm._library.memory_rules import span_bytes
from nvfp4_dual_gemm.emulator import binding, build
from nvfp4_dual_gemm.emulator.binding import Memory, Value
from nvfp4_dual_gemm.emulator.report import Departure, Report, judge
from nvfp4_dual_gemm.emulator.report import Fault as Fault
from nvfp4_dual_gemm.emulator.source import AnyPath, Source

_NAMES = ("a", "b1", "b2", "sfa_blocked", "sfb1_blocked", "sfb2_blocked", "c")


def custom_kernel(
    data: Sequence[torch.Tensor], source: AnyPath | None = None, strict: bool = True
) -> torch.Tensor:
    """Takes the contest's ten tensors, on the CPU, fills the last and returns it.

    `source` is a .cu file that exports dual_gemm_entry; the default is our Blackwell kernel. A
    broken rule raises a RuntimeError that names the warp and the source line. With `strict=False`,
    those that kernels are known to survive on hardware are warnings, one for each kind.
    """
    run(data, source=source, strict=strict)
    return data[-1]


def run(
    data: Sequence[torch.Tensor],
    *,
    source: AnyPath | None = None,
    config: str | None = None,
    **options: Any,
) -> Report:
    """`call` on the contest's ten tensors. `config` names one of ours."""
    if len(data) != 10:
        raise RuntimeError(f"data must hold the contest's ten tensors, but holds {len(data)}")
    tensors = dict(zip(_NAMES, (*data[:3], *data[6:]), strict=True))
    for name, tensor in tensors.items():
        _require_on_cpu(name, tensor)
    if source is not None and config is not None:
        raise RuntimeError("config is for our kernel, not for a source")
    return call(source, {**tensors, "config": config}, **options)


def call(
    source: AnyPath | None,
    arguments: Mapping[str, Value],
    *,
    writable: Collection[str] = ("c",),
    strict: bool = True,
    seed: int | None = None,
    sms: int | None = None,
    clusters: Iterable[int] | None = None,
    crowded: bool = False,
    **options: Any,
) -> Report:
    """Runs the emulator_entry of `source`, whose kernels may write only the `writable` tensors.

    With no `seed`, asynchronous work completes as late as it can; with one, in a random order.
    `sms` replaces the GPU's own count, and `clusters` picks those of each launch that run.
    On a `crowded` GPU, other work leaves room for one cluster at a time, unknown to the host.
    """
    if sms is not None and sms < 1:
        raise RuntimeError(f"sms must be positive, but is {sms}")
    memory = []
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            _require_on_cpu(name, value)
            memory += [Memory(name, value.data_ptr(), span_bytes(value), name in writable)]
    described = Source(source, **options)
    device = binding.device(build.library(described))
    with device.lock:
        device.begin(described.arch, seed, sms, list(clusters or ()), crowded)
        device.map(memory)
        device.call(arguments)
        answer = device.report()
    return judge(answer, strict)


def cost(
    m: int, n: int, k: int, source: AnyPath | None = None, config: str | None = None
) -> dict[str, float]:
    """Counts the work of one call on the contest's data. See Report.counts."""
    data = [tensor.cpu() for tensor in _paths.reference().generate_input(m, n, k, 1, 1111)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Departure)
        return run(data, source=source, config=config, strict=False).counts


def config_names(**options: Any) -> list[str]:
    return _ask(Source(**options), "nvfp4_config_names")


def ptx(source: AnyPath | None = None, csrc: AnyPath | None = None, **options: Any) -> str:
    """The PTX that the emulator interprets."""
    return build.ptx(Source(source, csrc=csrc, **options))


def unsupported(
    source: AnyPath | None = None, csrc: AnyPath | None = None, **options: Any
) -> list[str]:
    """The instructions, reachable or not, that the emulator would refuse, each with the reason."""
    return sorted(set(_ask(Source(source, csrc=csrc, **options), "emulator_unsupported")))


def _ask(source: Source, function: str) -> list[str]:
    device = binding.device(build.library(source))
    with device.lock:
        return device.ask(function).splitlines()


def _require_on_cpu(name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor) or tensor.device.type != "cpu":
        found = tensor.device if isinstance(tensor, torch.Tensor) else type(tensor).__name__
        raise RuntimeError(f"{name} must be a CPU tensor for the emulator, but is {found}")
