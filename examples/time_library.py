"""Times what `bench --suite mlp` does not, on the GPU present: python -m examples.time_library

GPU times come from replaying a CUDA graph of calls. Host times are those of queueing one call.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import nn

from nvfp4_dual_gemm import NVFP4Experts, NVFP4Linear, NVFP4SwiGLU, dual_gemm, gemm, quantize

Call = Callable[[], object]

SHAPES = ((1, 4096), (1, 17408), (16, 7168), (256, 7168), (8192, 7168))
INPUTS = 8  # At the largest shape, more than L2 holds.


def gpu_microseconds(calls: Sequence[Call]) -> float:
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    times = []
    for _ in range(7):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / len(calls))
    return statistics.median(times)


def host_microseconds(call: Call, count: int = 100) -> float:
    times = []
    for _ in range(31):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        times.append((time.perf_counter() - start) * 1e6 / count)
    return statistics.median(times)


def time_quantising() -> None:
    fixed = torch.tensor(0.003, device="cuda")
    quantize_tokens = torch.ops.nvfp4_dual_gemm.quantize_tokens
    ways: dict[str, Callable[[torch.Tensor], object]] = {
        "quantize": lambda x: quantize(x, fixed),
        "A layer, static": lambda x: quantize_tokens(x, fixed, None),
        "A layer, dynamic": lambda x: quantize_tokens(x, None, None),
        "A copy": torch.clone,
    }
    print("| Tokens | K |", *(f"{name} |" for name in ways))
    for rows, k in SHAPES:
        inputs = torch.randn(INPUTS, rows, k, dtype=torch.bfloat16, device="cuda").unbind() * 8
        times = [gpu_microseconds([partial(way, x) for x in inputs]) for way in ways.values()]
        print(f"| {rows} | {k} |", *(f"{us:.1f} |" for us in times))


def time_host() -> None:
    linear = nn.Linear(256, 128, False, "cuda", torch.bfloat16)
    x = torch.randn(8, 256, dtype=torch.bfloat16, device="cuda")
    experts = NVFP4Experts.from_weights(*x.new_ones(3, 4, 256, 256))
    routing = torch.randint(4, (8, 2), device="cuda"), torch.rand(8, 2, device="cuda")
    codes, scales = quantize(linear.weight)
    calls = {
        "nn.Linear": partial(linear, x),
        "NVFP4Linear": partial(NVFP4Linear.from_linear(linear), x),
        "NVFP4SwiGLU": partial(NVFP4SwiGLU.from_linears(linear, linear), x),
        "NVFP4SwiGLU, rounding its input": partial(
            NVFP4SwiGLU.from_linears(linear, linear, quantize_input=True), x
        ),
        "NVFP4Experts": partial(experts, x, *routing),
        "gemm": partial(gemm, x, codes, None, scales),
        "dual_gemm, into out": partial(
            dual_gemm, x, codes, codes, None, scales, scales, out=x.new_empty(8, 128)
        ),
        "quantize": partial(quantize, x),
    }
    for name, call in calls.items():
        print(f"{name}: {host_microseconds(call):.1f} us on the host")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("timing needs a GPU, and none is visible")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    with torch.no_grad():
        time_quantising()
        time_host()
