"""Prints the figures of docs/library.md for the GPU present: python -m examples.time_library

GPU times come from replaying a CUDA graph of calls that rotate through more data than L2 holds.
Host times are those of queueing a call from Python.
"""

import copy
import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nvfp4_dual_gemm import NVFP4SwiGLU, dual_gemm, quantize

Call = Callable[[], object]

LAYERS = ((576, 1536), (4096, 14336), (7168, 4096))  # K and N.
TOKENS = (1, 256, 4096)
ROTATED_BYTES = 256 * 2**20
INPUT_SCALE = 8 / (6 * 448)


class Bfloat16SwiGLU(nn.Module):
    """The usual fast form: one GEMM over both weights, then SiLU and the product."""

    def __init__(self, gate: nn.Linear, up: nn.Linear) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.cat([gate.weight, up.weight]))

    def forward(self, x: Tensor) -> Tensor:
        gate, up = (x @ self.weight.T).chunk(2, dim=-1)
        return nn.functional.silu(gate) * up


def gpu_microseconds(calls: Sequence[Call]) -> float:
    calls[0]()
    calls = list(calls) * math.ceil(16 / len(calls))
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


def activations(rows: int, k: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(rows, k, dtype=dtype, device="cuda")


def modules(k: int, n: int) -> dict[str, Any]:
    gate, up = (nn.Linear(k, n, False, "cuda", torch.bfloat16) for _ in range(2))
    return {
        "NVFP4, static": NVFP4SwiGLU.from_linears(gate, up, input_scale=INPUT_SCALE),
        "NVFP4, dynamic": NVFP4SwiGLU.from_linears(gate, up),
        "bf16": Bfloat16SwiGLU(gate, up),
    }


def time_quantize() -> None:
    for dtype in (torch.bfloat16, torch.float16):
        inputs = [activations(8192, 7168, dtype) for _ in range(4)]
        x, (codes, scales) = inputs[0], quantize(inputs[0], INPUT_SCALE)
        on_cpu = quantize(x[:128].cpu(), INPUT_SCALE)[0]
        torch.testing.assert_close(codes[:128].cpu(), on_cpu)
        ours = gpu_microseconds([partial(quantize, x, INPUT_SCALE) for x in inputs])
        copied = gpu_microseconds([x.clone for x in inputs])
        rate, copy_rate = (x.nbytes + codes.nbytes + scales.nbytes) / ours, 2 * x.nbytes / copied
        print(
            f"quantize 8192x7168 {dtype}: {ours:.1f} us, {rate / 1e6:.2f} TB/s; "
            f"copy {copied:.1f} us, {copy_rate / 1e6:.2f} TB/s; {rate / copy_rate:.0%} of it"
        )


def time_modules() -> None:
    print("| Tokens | K | N | NVFP4, static | NVFP4, dynamic | bf16 | bf16 GEMM alone |")
    print("|---:" * 7 + "|")
    for k, n in LAYERS:
        count = math.ceil(ROTATED_BYTES / (n * k))  # The two NVFP4 matrices take over N * K bytes.
        copies = {
            name: [copy.deepcopy(module) for _ in range(count)]
            for name, module in modules(k, n).items()
        }
        for tokens in TOKENS:
            x, times = activations(tokens, k), []
            exact = copies["bf16"][0](x).float()
            for name, layers in copies.items():
                if not (error := (layers[0](x) - exact).norm() / exact.norm()) < 0.3:
                    raise RuntimeError(f"{name} is off by {error:.0%} of the bf16 result")
                times.append(gpu_microseconds([partial(layer, x) for layer in layers]))
            gemms = [partial(nn.functional.linear, x, layer.weight) for layer in copies["bf16"]]
            times.append(gpu_microseconds(gemms))
            print(f"| {tokens} | {k} | {n} |", *(f"{us:.1f} |" for us in times))


def time_host() -> None:
    x = activations(128, 256)
    codes, scales = quantize(x)
    calls: dict[str, Call] = {
        "dual_gemm": partial(dual_gemm, codes, codes, codes, scales, scales, scales),
        "quantize": partial(quantize, x),
        "torch.mm": partial(torch.mm, x, x.T),
    }
    calls |= {name: partial(module, x) for name, module in modules(256, 128).items()}
    for name, call in calls.items():
        print(f"host time of {name}: {host_microseconds(call):.1f} us")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("timing needs a Hopper or Blackwell GPU, and none is visible")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    with torch.no_grad():
        time_quantize()
        time_modules()
        time_host()
