"""The layers that the suites `mlp` and `experts` time: sizes, random weights and a reference."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nvfp4_dual_gemm import NVFP4Experts
from nvfp4_dual_gemm._library.options import InputChoice
from nvfp4_dual_gemm._paths import reference


class Layer(NamedTuple):
    """An MLP from K to N and back, or `experts` of them of which each token goes to `top`."""

    n: int
    k: int
    experts: int | None = None
    top: int = 1


MLPS = (Layer(4096, 7168), Layer(14336, 4096), Layer(17408, 5120))
MLP_TOKENS = (1, 8, 16, 32, 64, 256, 2048)
EXPERT_LAYERS = (Layer(512, 2048, 256, 8), Layer(768, 2048, 128, 8))
EXPERT_TOKENS = (1, 8, 64, 512, 4096)
FP8_TOKENS = (256, 512, 1024, 2048, 4096)


class Weight(NamedTuple):
    """Bytes of codes, ([E,] rows, K/2), and of scales, ([E,] rows, K/16), with their factor."""

    codes: Tensor
    scales: Tensor
    factor: float  # A power of two, so that bf16 holds every weight exactly.

    @classmethod
    def random(cls, experts: int | None, rows: int, k: int) -> Weight:
        """Of a size that keeps a product about as large as its input."""
        shape = (experts, rows) if experts else (rows,)
        codes = torch.randint(256, (*shape, k // 2), dtype=torch.uint8)
        scales = torch.rand(*shape, k // 16).to(torch.float8_e4m3fn).view(torch.uint8)
        return cls(codes, scales, 2.0 ** -round(math.log2(3 * k) / 2))

    def named(self, prefix: str = "") -> dict[str, Tensor]:
        """As ModelOpt stores it."""
        return {
            f"{prefix}weight": self.codes,
            f"{prefix}weight_scale": self.scales.view(torch.float8_e4m3fn),
            f"{prefix}weight_scale_2": torch.tensor(self.factor, device=self.codes.device),
        }

    def in_bf16(self) -> Tensor:
        values = reference().decode(self.codes.flatten(0, -2), self.scales.flatten(0, -2))
        return values.mul_(self.factor).bfloat16().view(*self.codes.shape[:-1], -1)


class Weights(NamedTuple):
    gate_up: Weight  # The gate's rows come first.
    down: Weight

    @classmethod
    def random(cls, layer: Layer) -> Weights:
        n, k, experts, _ = layer
        return cls(Weight.random(experts, 2 * n, k), Weight.random(experts, k, n))

    def experts_module(self, quantize_input: InputChoice = None) -> NVFP4Experts:
        tensors = self.gate_up.named("gate_up_proj.") | self.down.named("down_proj.")
        return NVFP4Experts.from_tensors(tensors, activation="silu", quantize_input=quantize_input)


class Batch(NamedTuple):
    """Tokens, and the router's choices for them, which a plain MLP ignores."""

    x: Tensor  # (T, K) bf16
    expert_ids: Tensor  # (T, top) int64
    weights: Tensor  # (T, top) fp32

    @classmethod
    def random(cls, layer: Layer, tokens: int) -> Batch:
        scores, expert_ids = torch.randn(tokens, layer.experts or 1).topk(layer.top)
        return cls(torch.randn(tokens, layer.k).bfloat16(), expert_ids, scores.softmax(-1))


def expected(gate_up: Tensor, down: Tensor, batch: Batch) -> Tensor:
    """The layer's output in fp32, from its decoded weights."""
    gate_up, down = (x.view(-1, *x.shape[-2:]) for x in (gate_up, down))
    out = torch.zeros_like(batch.x, dtype=torch.float32)
    for expert in batch.expert_ids.unique().tolist():
        tokens, slots = (batch.expert_ids == expert).nonzero(as_tuple=True)
        gate, up = (batch.x[tokens].float() @ gate_up[expert].float().T).chunk(2, -1)
        hidden = torch.nn.functional.silu(gate) * up
        out[tokens] += batch.weights[tokens, slots, None] * (hidden @ down[expert].float().T)
    return out


def flops(layer: Layer, tokens: int) -> int:
    return 6 * tokens * layer.top * layer.n * layer.k


def bytes_moved(layer: Layer, batch: Batch) -> int:
    """The weights of the experts that were chosen, the tokens and the output, each once."""
    weights = len(batch.expert_ids.unique()) * 3 * layer.n * layer.k * 9 // 16
    return weights + 2 * batch.x.nbytes
