"""Rounds the weights of unquantised layers to the nearest NVFP4 values."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import arithmetic
from .checkpoint.tensors import Projection, stack_experts
from .packed import require_weight_shape

_CHUNK_ELEMENTS = 2**24  # Rounding takes some 30 bytes of temporaries for each weight.

# Block scales span 2^14.8. Under a factor this much too large, they begin to run out.
HARMLESS_SPREAD = 2.0**10


def round_together(weights: Mapping[str, Tensor], spread: float = math.inf) -> list[Projection]:
    """Takes matrices (N, K), or stacks (E, N, K) whose experts get a factor each.

    They share their factor, since an engine that fuses them keeps only one. The exception is a
    matrix that is more than `spread` times smaller than the largest.
    """
    for name, weight in weights.items():
        _require_roundable(name, weight)
    tensors = [weight.detach() for weight in weights.values()]
    if tensors[0].dim() == 2:
        return _round_matrices(tensors, spread)
    experts = [_round_matrices(list(each), spread) for each in zip(*tensors, strict=True)]
    return [stack_experts(each) for each in zip(*experts, strict=True)]


def round_weights(name: str, weight: Tensor) -> Projection:
    return round_together({name: weight})[0]


def round_linears(
    linears: Mapping[str, nn.Linear], input_scale: float | Tensor | None, spread: float = math.inf
) -> list[Projection]:
    """`round_together` for whole layers."""
    weights = {f"{name}.weight": linear.weight for name, linear in linears.items()}
    projections = round_together(weights, spread)
    for name, linear in linears.items():
        if isinstance(linear, nn.Module):
            _require_plain_linear(name, linear)
    input_factor = None
    if input_scale is not None:
        input_factor = torch.tensor(float(input_scale), dtype=torch.float32, device="cpu")
        if not 0 < input_factor.item() < math.inf:
            raise ValueError(f"input_scale must be positive and finite, but is {input_scale}")
    return [
        replace(projection, input_factor=input_factor, bias=linear.bias)
        for projection, linear in zip(projections, linears.values(), strict=True)
    ]


def round_linear(name: str, linear: nn.Linear, input_scale: float | Tensor | None) -> Projection:
    return round_linears({name: linear}, input_scale)[0]


def _require_roundable(name: str, weight: Tensor) -> None:
    require_weight_shape(*weight.shape[-2:])
    if not weight.is_floating_point() or weight.element_size() == 1:
        raise ValueError(f"{name} must be unquantised, but is {weight.dtype}")
    if not weight.is_meta and not weight.isfinite().all():
        raise ValueError(f"{name} must be finite, but holds a NaN or an infinity")


def _round_matrices(matrices: list[Tensor], spread: float) -> list[Projection]:
    own = torch.stack([arithmetic.dynamic_scale(m).to(matrices[0].device) for m in matrices])
    factors = own.where(own * spread < own.max(), own.max())
    return [_round_matrix(m, f.to(m.device)) for m, f in zip(matrices, factors, strict=True)]


def _round_matrix(weight: Tensor, factor: Tensor) -> Projection:
    chunks = weight.split(max(1, _CHUNK_ELEMENTS // weight.shape[1]))
    rounded = (arithmetic.quantize(chunk, factor) for chunk in chunks)
    codes, scales = map(torch.cat, zip(*rounded, strict=True))
    return Projection(codes, scales.view(torch.float8_e4m3fn), factor)


@torch.no_grad()
def _require_plain_linear(name: str, linear: nn.Linear) -> None:
    """Refuses a layer that does more than its weight and bias say, as one with an adapter does."""
    weight, bias = linear.weight, linear.bias
    if type(linear).forward is not nn.Linear.forward:
        others = [key for key, p in linear.named_parameters() if p is not weight and p is not bias]
        if others:
            raise ValueError(f"{name} must be a plain linear layer, but has {others[0]}: merge it")
    if weight.is_meta:
        return
    # This finds what hooks, buffers and a replaced forward add.
    probe = torch.linspace(-1, 2, 2 * weight.shape[1], device=weight.device).view(2, -1)
    probe = probe.mul(1000).sin().to(weight.dtype)
    if not torch.equal(linear(probe), functional.linear(probe, weight, bias)):
        raise ValueError(
            f"{name} must be a plain linear layer, but this {type(linear).__name__} computes "
            "something other than x @ weight.T + bias"
        )
