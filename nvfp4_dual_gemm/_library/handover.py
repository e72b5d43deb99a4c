"""Hidden values that go from a gate to the next layer in NVFP4, and are never stored in 16 bits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from . import rules


class RoundedInput(NamedTuple):
    """The input of one NVFP4Linear, as that layer would have rounded it."""

    codes: Tensor
    scales: Tensor
    row_factors: Tensor
    dtype: torch.dtype
    shape: tuple[int, ...]

    def operand_for(self, k: int, rounds: object) -> tuple[Tensor, Any, Any, torch.dtype]:
        """The a, sfa and row_factors of a layer's product, and the dtype of its output."""
        if self.shape[-1] != k:
            rules.refuse(f"x must have shape (..., {k}), but has {self.shape}")
        if rounds is not True:
            rules.refuse(f"x must be a tensor while quantize_input is {rounds}, but is in NVFP4")
        return self.codes, self.scales, self.row_factors, self.dtype


def is_unwatched(layer: nn.Module) -> bool:
    """A hook would expect the layer's input to be a tensor."""
    return not (
        layer._forward_pre_hooks
        or layer._forward_hooks
        or "forward" in layer.__dict__
        or torch_modules._global_forward_pre_hooks
        or torch_modules._global_forward_hooks
    )
