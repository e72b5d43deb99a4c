"""`tune`: checks and times every config on this GPU, and writes the winners into the table."""

import math
import multiprocessing
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from nvfp4_dual_gemm import _build, _jit
from nvfp4_dual_gemm._bench import table, timing
from nvfp4_dual_gemm._bench.kernels import Data
from nvfp4_dual_gemm._bench.shapes import RANKED, Shape

TIMEOUT_SECONDS = 120.0  # For one config on one shape.

Measure = Callable[[str, Shape], float]  # Microseconds for a config on a shape; inf if it declines.


def run(shapes: Sequence[Shape] | None) -> bool:
    timing.require_gpu("tune")
    timing.require_room(shapes or [])
    target = _build.target()
    path = table.path_for(_jit.arch(target))
    print("building csrc/", flush=True)
    library = _build.build_contest(target)
    configs = _jit.load(library).config_names()
    return tune(path, shapes, configs, partial(_measure, library), torch.cuda.get_device_name())


def tune(
    path: Path, shapes: Sequence[Shape] | None, configs: Sequence[str], measure: Measure, gpu: str
) -> bool:
    """Rewrites the rows of `shapes`. A config that fails on any of them wins none."""
    rows = table.parse(path.read_text())
    shapes = shapes or list(rows) or RANKED
    print(f"Microseconds a call on {gpu}")
    print(_line("config", shapes), flush=True)
    times = {}
    for config in configs:
        try:
            times[config] = _measure_apart(measure, config, shapes)
            print(
                _line(config, [f"{us:.1f}" if us < math.inf else "-" for us in times[config]]),
                flush=True,
            )
        except RuntimeError as error:
            print(_line(config, []), f"FAILED {error}", flush=True)
    for i, shape in enumerate(shapes):
        if all(each[i] == math.inf for each in times.values()):
            raise RuntimeError(f"every config failed or declined {shape}, so {path} is unchanged")

    winners = [min(times, key=lambda config: times[config][i]) for i in range(len(shapes))]
    print(_line("fastest", winners))
    for shape, config in zip(shapes, winners, strict=True):
        rows[shape] = table.Row(config, f"Timed on {gpu}.")
    path.write_text(table.render(path.stem.removesuffix("_table"), rows))
    print(f"wrote {path}; `nvfp4-dual-gemm bundle` takes it into submission.py")
    return len(times) == len(configs)


def _line(label: str, cells: Sequence[object]) -> str:
    return f"{label:<14}" + "".join(f"{cell!s:>16}" for cell in cells)


def _measure_apart(measure: Measure, config: str, shapes: Sequence[Shape]) -> list[float]:
    """Measures in a process of its own, so that a hang or a fault takes nothing else with it."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])  # Imported once; each child starts CUDA afresh.
    receiver, sender = context.Pipe(duplex=False)
    worker = context.Process(target=_work, args=(measure, config, shapes, sender))
    worker.start()
    sender.close()
    try:
        return [_receive(receiver, shape) for shape in shapes]
    finally:
        worker.kill()
        worker.join()
        receiver.close()


def _receive(receiver: Connection, shape: Shape) -> float:
    if not receiver.poll(TIMEOUT_SECONDS):
        raise RuntimeError(f"on {shape}: no answer in {TIMEOUT_SECONDS:g} s")
    try:
        answer: float | str = receiver.recv()
    except EOFError:
        answer = "its process died"
    if isinstance(answer, str):
        raise RuntimeError(f"on {shape}: {answer}")
    return answer


def _work(measure: Measure, config: str, shapes: Sequence[Shape], sender: Connection) -> None:
    try:
        for shape in shapes:
            sender.send(measure(config, shape))
    except RuntimeError as error:
        sender.send(str(error).partition("\n")[0])


def _measure(library: Path, config: str, shape: Shape) -> float:
    operator = _jit.load(library).run.default

    def kernel(data: Data) -> torch.Tensor:
        operator(*data[:3], *data[6:], config)
        return data[9]

    try:
        calls = timing.checked_calls(kernel, shape, timing.make_inputs(shape, timing.CONTEST))
    except RuntimeError as error:
        if f"{config} declines" in str(error):  # The words of csrc/host/dispatch.h.
            return math.inf
        raise
    return timing.time_calls({config: calls}, timing.CONTEST)[config].us
