"""The contest's way of timing: flush L2, then time many calls on many inputs between two events."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from nvfp4_dual_gemm._bench.kernels import Data, Kernel
from nvfp4_dual_gemm._bench.shapes import SEED, Shape
from nvfp4_dual_gemm._paths import reference

# The contest's flush writes 62.5 GiB. We write as much, but over a smaller buffer. Besides emptying
# L2 it lasts long enough for the host to queue all the calls, so that only the GPU is timed.
_FLUSH_BUFFER_BYTES = 2**29
_FLUSH_PASSES = 125
_FLUSH_PASSES_BEFORE_A_GRAPH = 25  # The host has only one launch to queue.
_INPUT_BUDGET_BYTES = 2**34
_FLOPS_IN_A_BRIEF_ROUND = 6e12  # About 10 ms on an H200.

Call = Callable[[], object]


@dataclass(frozen=True)
class Method:
    rounds: int
    calls: int  # In a round.
    inputs: int  # The calls take them in turn.


CONTEST = Method(rounds=15, calls=50, inputs=50)


def brief_method(flops: int) -> Method:
    """For suites of many shapes: fewer rounds, and fewer calls in each if they are long."""
    calls = max(5, min(CONTEST.calls, int(_FLOPS_IN_A_BRIEF_ROUND / flops)))
    return Method(rounds=5, calls=calls, inputs=calls)


def brief_method_for(shape: Shape) -> Method:
    """With fewer inputs too, as long as none is found in L2."""
    method = brief_method(shape.flops)
    return replace(method, inputs=min(method.calls, copies_past_l2(shape.bytes_read)))


def copies_past_l2(size: int) -> int:
    """So many of `size` bytes that four times L2 is read before one comes round again."""
    l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return 1 + -(-4 * l2_bytes // size)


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


def require_room(shapes: Sequence[Shape]) -> None:
    """Refuses a shape of which the GPU cannot hold one input, with its float64 reference."""
    free = torch.cuda.mem_get_info()[0]
    for shape in shapes:
        m, n, k, l = shape
        needed = _FLUSH_BUFFER_BYTES + _input_bytes(shape) + 10 * (m + 2 * n) * k + 20 * m * n * l
        if needed > free:
            raise RuntimeError(
                f"{shape} would need about {needed >> 30:,} GiB of GPU memory, "
                f"but {free / 2**30:.1f} GiB is free"
            )


def _input_bytes(shape: Shape) -> int:
    """With the peers' copies and outputs."""
    m, n, k, l = shape
    return 4 * l * ((m + 2 * n) * k + 4 * m * n)


def make_inputs(shape: Shape, method: Method) -> list[Data]:
    """The method's inputs, or fewer where so many would crowd the GPU."""
    torch.cuda.empty_cache()
    budget = min(_INPUT_BUDGET_BYTES, torch.cuda.mem_get_info()[0] // 2)
    count = max(1, min(method.inputs, budget // _input_bytes(shape)))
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


def time_calls(
    contenders: Mapping[str, Sequence[Call]], method: Method, in_graphs: bool = False
) -> dict[str, Timing]:
    """Times each contender's calls. They take turns, so that drifting clocks touch all alike."""
    flush = torch.empty(_FLUSH_BUFFER_BYTES // 4, dtype=torch.int32, device="cuda")
    passes = _FLUSH_PASSES_BEFORE_A_GRAPH if in_graphs else _FLUSH_PASSES
    queues = {}
    for name, calls in contenders.items():
        queue = list(itertools.islice(itertools.cycle(calls), method.calls))
        queues[name] = [_captured(queue)] if in_graphs else queue
    names = list(contenders)
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
    for _ in range(1 + method.rounds):
        for name in names:
            gpu_us, host_us = _time_round(queues[name], flush, passes)
            samples[name].append((gpu_us / method.calls, host_us / method.calls))
        names.append(names.pop(0))

    timings = {}
    for name, (_warm_up, *rounds) in samples.items():
        gpu, host = zip(*rounds, strict=True)
        timings[name] = Timing(statistics.median(gpu), min(gpu), max(gpu), statistics.median(host))
    return timings


def _captured(queue: Sequence[Call]) -> Call:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in queue:
            call()
    return graph.replay


def _time_round(queue: Sequence[Call], flush: torch.Tensor, passes: int) -> tuple[float, float]:
    """Microseconds for the whole queue, on the GPU and on the host."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(passes):
        flush.fill_(1)
    start.record()
    host_start = time.perf_counter()
    for call in queue:
        call()
    host_seconds = time.perf_counter() - host_start
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end) * 1e3, host_seconds * 1e6
