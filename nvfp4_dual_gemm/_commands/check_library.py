"""`check --library`: holds every operation and config of the library to its CPU path."""

import ctypes
import platform
import sys
import textwrap
from collections import Counter
from collections.abc import Sequence
from importlib import metadata

import torch

from nvfp4_dual_gemm._bench.shapes import Shape
from nvfp4_dual_gemm._commands.memory import require_room
from nvfp4_dual_gemm._library import binaries, checking, rules, trials
from nvfp4_dual_gemm.emulator.library import EmulatedGpu

_PACKAGE = "nvfp4-dual-gemm"


def run(shapes: Sequence[Shape] | None, emulate: bool, target: str | None) -> bool:
    shapes = shapes or [Shape(*sizes) for sizes in trials.SHAPES]
    for shape in shapes:
        _require_fit(shape)
    subject = EmulatedGpu(target or "100a") if emulate else _built_for_this_gpu()
    print(*_describe(subject), sep="\n")
    verdicts: Counter[str] = Counter()
    for binary in binaries.all_for(subject.target):
        for shape in shapes:
            print(f"{binary} on {shape}", flush=True)
            for outcome in checking.check(subject, binary, shape[:3]):
                verdicts[_report(outcome)] += 1
    runs = verdicts["ok"] + verdicts["FAILED"]
    print(f"{verdicts['ok']} of {runs} runs match the CPU on {subject.name}")
    return not verdicts["FAILED"]


def _require_fit(shape: Shape) -> None:
    if 0 in shape or shape.l != 1 or shape.n % rules.K_MULTIPLE or shape.k % rules.K_MULTIPLE:
        raise RuntimeError(
            f"--library needs a shape with no size of 0, L = 1, and N and K multiples of "
            f"{rules.K_MULTIPLE}, but has {shape}"
        )
    require_room(shape._replace(l=2 * trials.EXPERTS), checked=True)


def _built_for_this_gpu() -> checking.Gpu:
    if not torch.cuda.is_available():
        raise RuntimeError("--library needs a GPU or --emulate, but no GPU is visible")
    gpu = checking.Gpu(torch.device("cuda", torch.cuda.current_device()))
    print("loading the kernels; a first build takes some minutes", file=sys.stderr)
    list(binaries.build_together((binary, gpu.target) for binary in binaries.all_for(gpu.target)))
    return gpu


def _describe(subject: checking.Subject) -> list[str]:
    """What a bug report needs."""
    versions = [f"{each.name} {each.version}" for each in metadata.distributions(name=_PACKAGE)][:1]
    versions += [f"torch {torch.__version__}", f"Python {platform.python_version()}"]
    gpu = f"{subject.name}, target {subject.target}"
    if subject.device.type == "cuda":
        traits = torch.cuda.get_device_properties(subject.device)
        gpu += f", capability {traits.major}.{traits.minor}, {traits.multi_processor_count} SMs"
        gpu += f", driver for CUDA {_driver_version()}"
    return [", ".join([*versions, platform.platform()]), gpu]


def _driver_version() -> str:
    version = ctypes.c_int()
    if status := ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version)):
        rules.refuse(f"cuDriverGetVersion failed with CUresult {status}")
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def _report(outcome: checking.Outcome) -> str:
    verdict = "FAILED" if outcome.error else "ok" if outcome.served_by else "declined"
    kernel = outcome.served_by or outcome.asked_for or "no kernel"
    choice = "" if outcome.asked_for else f", as {outcome.operator} chooses"
    print(f"    {verdict:<9}{kernel}{choice}", flush=True)
    if outcome.error:
        print(textwrap.indent(outcome.error, " " * 13))
    return verdict
