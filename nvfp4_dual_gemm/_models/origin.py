"""What a checkpoint held that the model's modules do not, kept so that saving loses none of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Expanded(NamedTuple):
    """A quantised matrix that the model holds in 16 bits."""

    key: str  # Of the parameter.
    part: Any  # Its index in that parameter, which may be a stack of experts.
    tensors: dict[str, Tensor]  # As they were stored, with no bias.
    decode: Callable[[Mapping[str, Tensor]], Tensor]

    def is_in(self, state: Mapping[str, Tensor]) -> bool:
        if self.key not in state:
            return False
        weight = state[self.key][self.part]
        stored = {key: tensor.to(weight.device) for key, tensor in self.tensors.items()}
        return torch.equal(weight, self.decode(stored).to(weight.dtype))


@dataclass
class Origin:
    """Its large tensors map the checkpoint's files, and so take no memory. Empty if converted."""

    scheme: dict[str, Any] = field(default_factory=dict)  # Its quantization_config.
    formats: dict[str, str] = field(default_factory=dict)  # What that config describes.
    keys: dict[str, str] = field(default_factory=dict)  # For each of the model's, the stored key.
    expert_names: dict[str, Sequence[str]] = field(default_factory=dict)  # By layer.
    unused: dict[str, Tensor] = field(default_factory=dict)  # By stored key.
    expanded: list[Expanded] = field(default_factory=list)
    conversions: list[Any] | None = None  # The model's `_weight_conversions`, after a first save.

    def within(self, name: str) -> Origin:
        """That of a model inside this one, such as its backbone, which can be saved alone."""
        unused = {
            key.removeprefix(name + "."): self.unused[stored]
            for key, stored in self.keys.items()
            if stored in self.unused and key.startswith(name + ".")
        }
        return Origin(self.scheme, unused=unused)
