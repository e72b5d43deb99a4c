"""Carries a gate's outputs to the down projection in NVFP4, through vLLM's own layers."""

from typing import Any

from torch import Tensor, nn


class HandedOver:
    """What an NVFP4SwiGLU made for one layer, with the little that vLLM asks of a tensor."""

    ndim = 2  # So vLLM does not flatten it. The library keeps its leading axes.

    def __init__(self, rounded: Any) -> None:
        self.rounded = rounded

    def view(self, *shape: int) -> "HandedOver":
        *parts, own = self.rounded
        return HandedOver(type(self.rounded)(*parts, (*shape[:-1], own[-1])))


def gated(layer: Any, down: Any, x: Tensor) -> Any:
    """The output of a fused `layer`, which only `down` reads. Hooks would expect a tensor."""
    if _has_hooks(layer) or _has_hooks(down) or any(down.quant_method.margins):
        return layer.packed(x)
    hidden = layer.packed(x, into=down.packed)
    return hidden if isinstance(hidden, Tensor) else HandedOver(hidden)


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)
