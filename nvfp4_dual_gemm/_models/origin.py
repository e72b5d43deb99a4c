"""What a checkpoint held that the model's modules do not, kept so that saving loses none of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .expanding import Expanded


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
