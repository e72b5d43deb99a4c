"""What a layer computes beside its weights, as the one tensor that a state_dict holds for it.

It is a tensor because safetensors and torch.distributed.checkpoint keep nothing else. Every state
has it, since the latter reads only the keys that the receiving layer has.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Final, Literal, NamedTuple

import torch
from torch import Tensor

KEY = "nvfp4_options"

FP8: Final = "fp8"
InputChoice = bool | Literal["fp8"] | None

# Stored by their places, so both may only grow at the end.
_ACTIVATIONS = (None, "silu", "gelu_tanh", "relu2")
_INPUTS: tuple[InputChoice, ...] = (None, False, True, FP8)


def checked_input(choice: object) -> InputChoice:
    if choice not in _INPUTS:
        raise ValueError(f'quantize_input must be None, False, True or "fp8", but is {choice!r}')
    return _INPUTS[_INPUTS.index(choice)]


class Options(NamedTuple):
    activation: str | None  # None for a linear layer.
    limit: float | None
    quantize_input: InputChoice

    def joined(self, stored: Options, key: str) -> Options:
        """Both, unless they clash. A linear layer leaves the gate open, and None the input."""
        gated = self.activation and stored.activation
        for name, ours, theirs in zip(self._fields, self, stored, strict=True):
            both_say = None not in (ours, theirs) if name == "quantize_input" else gated
            if both_say and ours != theirs:
                raise ValueError(
                    f"{key} says that the state's {name} is {theirs}, but the layer's is {ours}"
                )
        return self if stored.quantize_input is None else stored

    def numbers(self) -> list[float]:
        limit = math.inf if self.limit is None else self.limit
        return [_ACTIVATIONS.index(self.activation), limit, _INPUTS.index(self.quantize_input)]

    def tensor(self, device: torch.device) -> Tensor:
        return torch.tensor(self.numbers(), dtype=torch.float64, device=device)


def blank() -> Tensor:
    """States nothing. It is not on the meta device, since a loader may leave it unassigned."""
    return torch.full((3,), math.nan, dtype=torch.float64, device="cpu")


def read(tensors: Mapping[str, Tensor], prefix: str) -> Options | None:
    """The options under `prefix`. Checkpoints, and states from version 0.1, have none."""
    stored = tensors.get(prefix + KEY)
    if stored is None or stored.is_meta:
        return None
    if stored.shape != (3,) or stored.dtype != torch.float64:
        raise ValueError(
            f"{prefix}{KEY} must be (3,) of torch.float64, "
            f"but is {tuple(stored.shape)} of {stored.dtype}"
        )
    activation, limit, rounds = numbers = stored.tolist()
    if all(map(math.isnan, numbers)):
        return None
    if not (activation in range(len(_ACTIVATIONS)) and limit > 0 and rounds in range(len(_INPUTS))):
        raise ValueError(f"{prefix}{KEY} is damaged or from a later version: it holds {numbers}")
    return Options(
        _ACTIVATIONS[int(activation)], None if limit == math.inf else limit, _INPUTS[int(rounds)]
    )


def dotted(prefix: str) -> str:
    return prefix and prefix.removesuffix(".") + "."


def without(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The tensors under `prefix` that are no layer's options, as checkpoint/ parses them."""
    return {k: t for k, t in tensors.items() if k.startswith(prefix) and not is_key(k)}


def is_key(key: str) -> bool:
    return key.rpartition(".")[2] == KEY
