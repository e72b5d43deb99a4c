"""The contest's way of timing: flush L2, then time 50 calls on 50 inputs between two events."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from nvfp4_dual_gemm._commands.kernels import Data, Kernel
from nvfp4_dual_gemm._commands.shapes import SEED, Shape
from nvfp4_dual_gemm._paths import reference

CALLS = 50
ROUNDS = 15

# The contest's flush writes 62.5 GiB. We write as much, but over a smaller buffer. Besides emptying
# L2 it lasts long enough for the host to queue all the calls, so that only the GPU is timed.
_FLUSH_BUFFER_BYTES = 2**29
_FLUSH_PASSES = 125
_INPUT_BUDGET_BYTES = 2**34

Call = Callable[[], object]


@dataclass
class Timing:
    us: float  # A call's time on the GPU: the median over the rounds.
    min_us: float
    max_us: float
    host_us: float  # The time that the host takes to queue a call.


def require_gpu(command: str) -> None:
    if not torch.cuda.is_available():
        raise RuntimeError(
            f"{command} needs a GPU, and none is visible. `check --emulate` and `cost` need none."
        )


def make_inputs(shape: Shape) -> list[Data]:
    """An input for each call. Where so many would crowd the GPU, fewer, to be taken in turn."""
    m, n, k, l = shape
    bytes_each = 4 * l * ((m + 2 * n) * k + 4 * m * n)  # With the peers' copies and outputs.
    torch.cuda.empty_cache()
    budget = min(_INPUT_BUDGET_BYTES, torch.cuda.mem_get_info()[0] // 2)
    count = max(1, min(CALLS, budget // bytes_each))
    return [reference().generate_input(*shape, SEED + index) for index in range(count)]


def checked_calls(kernel: Kernel, shape: Shape, inputs: Sequence[Data]) -> list[Call]:
    """Runs the kernel on all inputs back to back, and returns those calls if each was right."""
    expected = [reference().ref_kernel(data) for data in inputs]
    outputs = [kernel(data) for data in inputs]
    torch.cuda.synchronize()
    for index, pair in enumerate(zip(outputs, expected, strict=True)):
        right, message = reference().compare(*pair)
        if not right:
            raise RuntimeError(f"wrong result on {shape}, seed {SEED + index}: {message}")
    return [partial(kernel, data) for data in inputs]


def time_calls(contenders: Mapping[str, Sequence[Call]]) -> dict[str, Timing]:
    """Times each contender's calls. They take turns, so that drifting clocks touch all alike."""
    flush = torch.empty(_FLUSH_BUFFER_BYTES // 4, dtype=torch.int32, device="cuda")
    names = list(contenders)
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
    for _ in range(1 + ROUNDS):
        for name in names:
            samples[name].append(_time_round(contenders[name], flush))
        names.append(names.pop(0))

    timings = {}
    for name, (_warm_up, *rounds) in samples.items():
        gpu, host = zip(*rounds, strict=True)
        timings[name] = Timing(statistics.median(gpu), min(gpu), max(gpu), statistics.median(host))
    return timings


def _time_round(calls: Sequence[Call], flush: torch.Tensor) -> tuple[float, float]:
    """Microseconds a call, on the GPU and on the host."""
    queue = list(itertools.islice(itertools.cycle(calls), CALLS))
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(_FLUSH_PASSES):
        flush.fill_(1)
    start.record()
    host_start = time.perf_counter()
    for call in queue:
        call()
    host_seconds = time.perf_counter() - host_start
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end) * 1e3 / CALLS, host_seconds * 1e6 / CALLS
