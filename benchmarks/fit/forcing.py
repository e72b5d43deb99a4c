"""Times the library's calls with a config and a variant of our choosing."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from nvfp4_dual_gemm import quantize
from nvfp4_dual_gemm._bench import layers, timing
from nvfp4_dual_gemm._bench.layers import Batch, Weight, Weights
from nvfp4_dual_gemm._library.binaries import Binary, Decision
from nvfp4_dual_gemm._library.entry import Launch
from nvfp4_dual_gemm._library.kernels import Kernels
from nvfp4_dual_gemm._library.launch import gpu_launch

CALLS = 12

Timer = Callable[[Kernels], float]  # Gives the microseconds of one call.


class Layer(NamedTuple):
    m: int
    n: int
    k: int
    products: int  # 2 with a gate.


def forcing(config: str, variant: int | None = None) -> Kernels:
    """An empty `config` leaves the choice to the build."""

    def note(decision: Decision) -> None:
        decision.variant = variant or decision.variant

    def launcher(binary: Binary, device: torch.device) -> Launch:
        return gpu_launch(binary, device, config, note)

    return Kernels("cuda", launcher)


def product_timer(layer: Layer, packed_tokens: bool = False) -> Timer:
    m, n, k, products = layer
    with torch.device("cuda"):
        x, weight, one = torch.randn(m, k).bfloat16(), Weight.random(products, n, k), torch.ones(())
    a, sfa = quantize(x) if packed_tokens else (x, None)
    copies = [
        (weight.codes.clone(), weight.scales.flatten(1).clone())
        for _ in range(min(CALLS, timing.copies_past_l2(weight.codes.nbytes)))
    ]

    def call(kernels: Kernels, index: int) -> None:
        (b, *up), (sfb, *sfup) = (t.unbind() for t in copies[index % len(copies)])
        if up:
            factors = one, one, 1.0, 1.0, None
            kernels.gated_gemm(a, b, *up, sfa, sfb, *sfup, *factors, "silu", None, x.dtype)
        else:
            kernels.gemm(a, b, sfa, sfb, one, 1.0, None, None, x.dtype)

    return _timer(call)


def experts_timer(layer: layers.Layer, tokens: int) -> Timer:
    with torch.device("cuda"):
        batches = [Batch.random(layer, tokens) for _ in range(CALLS)]
        module = Weights.random(layer).experts_module()
    stacks = [t for weight in module.packed() for t in weight.operands()[:3]]
    count = min(CALLS, timing.copies_past_l2(layers.bytes_moved(layer, batches[0])))
    copies = [[t.clone() for t in stacks] for _ in range(count)]
    return _timer(
        lambda kernels, i: kernels.experts(*batches[i], *copies[i % count], 0, "silu", None, 0)
    )


def _timer(call: Callable[[Kernels, int], Any]) -> Timer:
    """In a CUDA graph, where every other call follows a small kernel of torch's, as in a model."""
    small = torch.ones((), device="cuda")

    def time_us(kernels: Kernels) -> float:
        graph = torch.cuda.CUDAGraph()
        call(kernels, 0)
        graph.capture_begin()
        for index in range(CALLS):
            call(kernels, index)
            if index % 2:
                small.neg_()
        graph.capture_end()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
        for event in events:
            graph.replay()
            event.record()
        events[-1].synchronize()
        return min(a.elapsed_time(b) for a, b in itertools.pairwise(events)) * 1e3 / CALLS

    return time_us
