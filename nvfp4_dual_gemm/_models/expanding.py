"""Decodes the quantised matrices that a model must hold unpacked."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._library.checkpoint import fp8
from .._library.checkpoint.config import Config
from .._library.checkpoint.tensors import parse_linear
from .._library.layout import to_blocked
from .._library.operators import dequantize

Tensors = Mapping[str, Tensor]


def is_packed(tensors: Tensors) -> bool:
    return any(t.dtype == torch.uint8 and t.dim() > 1 for t in tensors.values())


class Format(NamedTuple):
    """How the matrix under `prefix` is stored."""

    name: str | None  # None if it is not quantised, as some experts among quantised ones are not.
    prefix: str
    scales: str = ""  # For FP8: their key, and their block.
    block: fp8.Block = (1, 1)

    @classmethod
    def of(cls, tensors: Tensors, prefix: str, config: Config) -> "Format":
        if is_packed(tensors):
            return cls("NVFP4", prefix)
        leaves = {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}
        weight, others = leaves.get("weight"), leaves.keys() - {"weight", "input_scale"}
        if weight is not None and weight.dim() == 2 and weight.is_floating_point():
            if weight.itemsize > 1 and not others:
                return cls(None, prefix)
            if weight.itemsize == 1 and len(others) == 1 and min(others) in fp8.SCALE_NAMES:
                key = prefix + min(others)
                return cls("FP8", prefix, key, fp8.find_block(config, key, weight, tensors[key]))
        found = ", ".join(f"{leaf} ({tensor.dtype})" for leaf, tensor in sorted(leaves.items()))
        raise ValueError(f"{prefix[:-1]} must be NVFP4, FP8 or unquantised, but holds {found}")

    def decode(self, tensors: Tensors) -> Tensor:
        if self.name == "NVFP4":
            projection = parse_linear(tensors, self.prefix, expert=True)  # Its input stays 16-bit.
            return dequantize(projection.codes, to_blocked(projection.scales), projection.factor)
        weight = tensors[self.prefix + "weight"]
        return fp8.decode(weight, tensors[self.scales], self.block) if self.name else weight


class Expanded(NamedTuple):
    """A matrix that the model holds decoded, with the tensors that the checkpoint had for it."""

    key: str  # Of the parameter.
    part: Any  # Its index in that parameter, which may be a stack of experts.
    tensors: Tensors
    format: Format

    def is_unchanged(self, state: Tensors) -> bool:
        if self.key not in state:
            return False
        weight = state[self.key][self.part]
        stored = {key: tensor.to(weight.device) for key, tensor in self.tensors.items()}
        return torch.equal(weight, self.format.decode(stored).to(weight.dtype))
