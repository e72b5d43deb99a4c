"""The suite `chain`: the four products of a decoding step through one layer, in a CUDA graph.

They are q, k and v merged; o; gate and up; and down. Each takes the output of the one before.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nvfp4_dual_gemm import NVFP4Linear, NVFP4SwiGLU
from nvfp4_dual_gemm._bench import passes, report, timing
from nvfp4_dual_gemm._bench.floor import rates_of
from nvfp4_dual_gemm._bench.layers import Weight
from nvfp4_dual_gemm._bench.peers import require_close
from nvfp4_dual_gemm._bench.report import Report
from nvfp4_dual_gemm._bench.shapes import SEED


class Model(NamedTuple):
    hidden: int
    queries: int  # The width of all heads together, as is that of the keys.
    keys: int
    intermediate: int

    def matrices(self) -> list[tuple[int, int]]:
        hidden, queries, keys, inner = self
        return [
            (queries + 2 * keys, hidden),
            (hidden, queries),
            (2 * inner, hidden),
            (hidden, inner),
        ]


MODELS = {
    "Llama-3-8B": Model(4096, 4096, 1024, 14336),
    "Llama-3.2-1B": Model(2048, 2048, 512, 8192),
    "Qwen2.5-7B": Model(3584, 3584, 512, 18944),
    "Qwen3-32B": Model(5120, 8192, 1024, 25600),
    "Llama-3-70B": Model(8192, 8192, 1024, 28672),
}
TOKENS = (1, 16, 64)
_METHOD = timing.Method(rounds=7, calls=32, inputs=1)
_TOLERANCE = 0.02  # Both sides round to bf16 four times, and the gate doubles an error.

Products = Sequence[Callable[[Tensor], Tensor]]


@torch.no_grad()
def measure() -> Report:
    torch.manual_seed(SEED)
    references = {"bf16": "torch's bf16 GEMMs on weights decoded beforehand, and a gate pass"}
    if rates := rates_of(torch.cuda.get_device_name()):
        references["floor"] = f"the datasheet's {rates}"
    rows = []
    for name, model in MODELS.items():
        with torch.device("cuda"):
            weights = [Weight.random(None, *sizes) for sizes in model.matrices()]
        count = sum(n * k for n, k in model.matrices())
        chains = {
            "library": past_l2(ours(weights), count * 9 // 16),
            "bf16": past_l2(_in_bf16(weights), 2 * count),
        }
        for tokens in TOKENS:
            x = torch.randn(tokens, model.hidden, dtype=torch.bfloat16, device="cuda")
            calls = {
                who: [partial(step, model, products, x) for products in copies]
                for who, copies in chains.items()
            }
            require_close(calls["library"][0](), calls["bf16"][0](), _TOLERANCE)
            timings = timing.time_calls(calls, _METHOD, in_graphs=True)
            flops = 2 * tokens * count
            floor_us = rates.floor_us(flops, count * 9 // 16) if rates else None
            rows.append(report.row(f"{tokens} x {name}", flops, _METHOD, timings, floor_us, {}))
    return report.whole(rows, references, "Tokens x model")


def step(model: Model, products: Products, x: Tensor) -> Tensor:
    qkv, o, gate_up, down = products
    return down(gate_up(o(qkv(x)[:, : model.queries])))


def ours(weights: Sequence[Weight]) -> Products:
    qkv, o, gate_up, down = weights
    linears = [NVFP4Linear.from_tensors(weight.named()) for weight in (qkv, o, down)]
    gated = NVFP4SwiGLU.from_tensors(gate_up.named("gate_up_proj."), activation="silu")
    return *linears[:2], gated, linears[2]


def past_l2(products: Products, size: int) -> list[Products]:
    return [copy.deepcopy(products) for _ in range(timing.copies_past_l2(size))]


def _in_bf16(weights: Sequence[Weight]) -> Products:
    def gated(weight: Tensor, x: Tensor) -> Tensor:
        return passes.gate_pass(x @ weight.T, x.new_empty(len(x), len(weight) // 2))

    qkv, o, gate_up, down = (weight.in_bf16() for weight in weights)
    linears: Any = [partial(torch.nn.functional.linear, weight=w) for w in (qkv, o, down)]
    return *linears[:2], partial(gated, gate_up), linears[2]
