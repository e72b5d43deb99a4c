"""What NVFP4SwiGLU and NVFP4Experts share: an activation, and projections that load together."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from . import options, rules
from .checkpoint.tensors import Projection, to_modelopt
from .layer import Layer
from .packed import PackedWeight

if TYPE_CHECKING:
    from typing_extensions import Self


def stated_gate(
    tensors: Mapping[str, Tensor], prefix: str, activation: str | None, limit: float | None
) -> tuple[str, float | None]:
    """The arguments, with what a layer's own state says for each that is None."""
    if stored := options.read(tensors, prefix):
        activation = activation or stored.activation
        limit = stored.limit if limit is None else limit
    if activation is None:
        raise ValueError(
            f"activation must be given, since the tensors have no {prefix}{options.KEY}"
        )
    return activation, limit


class GatedLayer(Layer):
    """It loads all of its projections or none, under any of their names."""

    PROJECTIONS: tuple[str, ...]  # The names of its PackedWeights.

    activation: str

    def __init__(self, activation: str, limit: float | None) -> None:
        super().__init__()
        limit = None if limit == math.inf else limit
        try:
            self.require_activation(activation, limit)
        except RuntimeError as error:
            raise ValueError(str(error)) from None
        self.activation = activation
        self.limit = None if limit is None else float(limit)

    @staticmethod
    def require_activation(activation: str, limit: float | None) -> None:
        rules.require_gate(activation, limit)

    def describe_gate(self) -> str:
        activation = f", activation={self.activation}" * (self.activation != "silu")
        return activation + f", limit={self.limit}" * (self.limit is not None)

    def parse(self, tensors: Mapping[str, Tensor], prefix: str) -> list[Projection]:
        raise NotImplementedError

    def packed(self) -> list[PackedWeight]:
        return [getattr(self, name) for name in self.PROJECTIONS]

    def hold(self, projections: Sequence[Projection], *, copy_codes: bool = True) -> Self:
        for weight, projection in zip(self.packed(), projections, strict=True):
            weight.hold(projection, copy_codes=copy_codes)
        self._await_loader()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """Rewrites this layer's keys to those of its children, which torch loads next."""
        super()._load_from_state_dict(state_dict, prefix, *others)
        *_, unexpected_keys, errors = others
        stems = *self.stems(prefix), prefix + options.KEY
        unexpected_keys[:] = [key for key in unexpected_keys if not key.startswith(stems)]
        tensors = {key: state_dict.pop(key) for key in list(state_dict) if key.startswith(stems)}
        if all(map(options.is_key, tensors)):
            return
        renamed: dict[str, Tensor] = {}
        try:
            stored = self._fitting_options(tensors, prefix)
            projections = self.parse(options.without(tensors, prefix), prefix)
            for name, projection in zip(self.PROJECTIONS, projections, strict=True):
                getattr(self, name).require_fit(projection, prefix)
                renamed |= to_modelopt(projection, f"{prefix}{name}.")
        except ValueError as error:
            errors.append(str(error))
            return
        state_dict.update(renamed)
        self._adopt(stored)
