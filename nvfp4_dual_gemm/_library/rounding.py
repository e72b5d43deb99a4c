"""Rounds the weights of unquantised layers to the nearest NVFP4 values."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import arithmetic
from .checkpoint.tensors import Projection
from .packed import require_weight_shape

_CHUNK_ELEMENTS = 2**24  # Rounding takes some 30 bytes of temporaries for each weight.


def round_weights(name: str, weight: Tensor) -> Projection:
    """Takes (N, K), or (E, N, K) for experts, which get a factor each."""
    weight = weight.detach()
    require_weight_shape(*weight.shape[-2:])
    if not weight.is_floating_point() or weight.element_size() == 1:
        raise ValueError(f"{name} must be unquantised, but is {weight.dtype}")
    if not weight.is_meta and not weight.isfinite().all():
        raise ValueError(f"{name} must be finite, but holds a NaN or an infinity")
    if weight.dim() == 2:
        return Projection(*_round_matrix(weight))
    return Projection(*map(torch.stack, zip(*map(_round_matrix, weight), strict=True)))


def _round_matrix(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    factor = arithmetic.dynamic_scale(weight)
    chunks = weight.split(max(1, _CHUNK_ELEMENTS // weight.shape[1]))
    codes, scales = map(
        torch.cat, zip(*(arithmetic.quantize(c, factor) for c in chunks), strict=True)
    )
    return codes, scales.view(torch.float8_e4m3fn), factor


def round_linear(name: str, linear: nn.Linear, input_scale: float | Tensor | None) -> Projection:
    projection = round_weights(f"{name}.weight", linear.weight)
    if isinstance(linear, nn.Module):
        _require_plain_linear(name, linear)
    input_factor = None
    if input_scale is not None:
        input_factor = torch.tensor(float(input_scale), dtype=torch.float32, device="cpu")
        if not 0 < input_factor.item() < math.inf:
            raise ValueError(f"input_scale must be positive and finite, but is {input_scale}")
    return replace(projection, input_factor=input_factor, bias=linear.bias)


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
