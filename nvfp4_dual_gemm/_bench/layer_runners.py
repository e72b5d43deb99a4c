"""The ways to run a whole layer: the library, Humming and bf16 torch.

Each loads the weights once, and gives a `Runner`: a function from a batch to the call to time.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from nvfp4_dual_gemm import NVFP4Linear, NVFP4SwiGLU
from nvfp4_dual_gemm._bench import passes
from nvfp4_dual_gemm._bench.layers import Batch, Layer, Weights
from nvfp4_dual_gemm._library.options import InputChoice

if TYPE_CHECKING:
    from nvfp4_dual_gemm._bench.humming_layers import Product

# Successive calls take turns on this many copies of the weights, so that none finds them in L2.
COPIES = 6

Runner = Callable[[Batch], Callable[[], Tensor]]
T = TypeVar("T")


def _in_turn(loaded: T) -> Iterator[T]:
    return itertools.cycle([loaded, *(copy.deepcopy(loaded) for _ in range(COPIES - 1))])


def library(layer: Layer, weights: Weights, quantize_input: InputChoice = None) -> Runner:
    """Our modules, around a weight-only checkpoint's tensors. They route the tokens."""
    module: torch.nn.Module
    if layer.experts:
        module = weights.experts_module(quantize_input)
    else:
        gate_up, down = weights.gate_up.named("gate_up_proj."), weights.down.named("down_proj.")
        options: dict[str, Any] = {"quantize_input": quantize_input}
        module = torch.nn.Sequential(
            NVFP4SwiGLU.from_tensors(gate_up, activation="silu", **options),
            NVFP4Linear.from_tensors(down, "down_proj", **options),
        )
    modules = _in_turn(module)

    def runner(batch: Batch) -> Callable[[], Tensor]:
        module, arguments = next(modules), batch if layer.experts else (batch.x,)
        return lambda: module(*arguments)

    return runner


def bf16(layer: Layer, gate_up: Tensor, down: Tensor) -> Runner:
    """cuBLAS, or torch's grouped GEMM on tokens whose order was worked out beforehand."""
    matrices = _in_turn((gate_up, down))

    def runner(batch: Batch) -> Callable[[], Tensor]:
        gate_up, down = (each.mT for each in next(matrices))
        hidden = batch.x.new_empty(batch.expert_ids.numel(), layer.n)
        if not layer.experts:
            return lambda: passes.gate_pass(batch.x @ gate_up, hidden) @ down
        choices = batch.expert_ids.flatten()
        order = choices.argsort(stable=True)
        tokens, places = order // layer.top, order.argsort()
        ends = choices.bincount(minlength=layer.experts).cumsum(0).int()

        def call() -> Tensor:
            both = torch._grouped_mm(batch.x.index_select(0, tokens), gate_up, offs=ends)
            rows = torch._grouped_mm(passes.gate_pass(both, hidden), down, offs=ends)
            return passes.weighted_sum(rows, batch.weights, places)

        return call

    return runner


def humming_products(layer: Layer, tokens: int, dependent_launch: bool) -> "list[Product]":
    from nvfp4_dual_gemm._bench.humming_layers import Product

    return [
        Product(tokens * layer.top, n, k, torch.bfloat16, layer.experts, dependent_launch)
        for n, k in ((2 * layer.n, layer.k), (layer.k, layer.n))
    ]


def humming(layer: Layer, weights: Weights, dependent_launch: bool) -> Runner:
    """Its routing is sorted beforehand, off the clock."""
    from nvfp4_dual_gemm._bench import humming_layers

    pairs = itertools.cycle(
        [[humming_layers.layer(*each, torch.bfloat16) for each in weights] for _ in range(COPIES)]
    )

    def runner(batch: Batch) -> Callable[[], Tensor]:
        gate_up, down = next(pairs)
        products = humming_products(layer, len(batch.x), dependent_launch)
        first, second = map(humming_layers.options, products)
        hidden = batch.x.new_empty(batch.expert_ids.numel(), layer.n)
        if layer.experts:
            first |= humming_layers.routing(products[0], batch.expert_ids) | {"top_k": layer.top}
            second |= humming_layers.routing(products[1], batch.expert_ids)

        def call() -> Tensor:
            rows = down(passes.gate_pass(gate_up(batch.x, **first), hidden), **second)
            return passes.weighted_sum(rows, batch.weights) if layer.experts else rows

        return call

    return runner
