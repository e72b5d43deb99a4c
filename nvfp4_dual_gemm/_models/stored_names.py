"""The keys under which a model is saved: those of its architecture's checkpoints, if they load."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from .experts_interface import GATED_NAMINGS
from .key_places import KeyMap, copies
from .origin import Origin


class StoredNames:
    """Names the plain tensors of a model's state, and its packed layers.

    transformers would undo all its conversions on all that it saves, and so split or permute packed
    tensors. Here only renamings reach those, and the model is left with no conversions to undo.
    """

    def __init__(
        self,
        model: Any,
        origin: Origin,
        plain: Collection[str],
        linears: Collection[str],
        experts: Collection[str],
    ) -> None:
        self._model, self._known = model, origin.keys
        self._conversions = get_model_conversion_mapping(model)
        if origin.conversions is None:
            used = getattr(model, "_weight_conversions", None)
            usual = get_model_conversion_mapping(model, add_legacy=False)
            usual = [c for c in usual if not isinstance(c, PrefixChange)]
            origin.conversions = usual if used is None else used
        model._weight_conversions = []

        weights = [f"{name}.weight" for name in linears]
        self._undone = [c for c in origin.conversions if not _converts_any(c, weights)]
        reverse = [conversion.reverse_transform() for conversion in reversed(self._undone)]
        self._renamings = copies(reverse, WeightRenaming)
        self._converters = copies(reverse, WeightConverter)

        self._experts = {f"{name}.0.down_proj.weight": name for name in experts}
        self._state = {*plain, *weights, *(f"{name}.down_proj" for name in experts)}
        self._loader = self._key_map()
        self.keys = {
            key: self._stored_key(key)
            for key in sorted([*plain, *weights, *self._experts], key=dot_natural_key)
        }

    def linear(self, name: str) -> str:
        return self.keys[f"{name}.weight"].removesuffix("weight")

    def experts(self, name: str) -> str:
        return self.keys[f"{name}.0.down_proj.weight"].rsplit(".", 3)[0] + "."

    def gated_expert_names(self) -> Sequence[str]:
        patterns = (p for c in self._conversions for p in c.source_patterns)
        return GATED_NAMINGS[any("experts" in p and "w1" in p for p in patterns)]

    def plain(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Some tensors must also be rearranged, as 16-bit experts are taken apart."""
        moved = {
            key: tensor
            for key, tensor in state.items()
            if self.keys[key] != self._known.get(key)
            and rename_source_key(key, [], self._converters)[1]
        }
        self._model._weight_conversions = self._undone
        try:
            reverted = revert_weight_conversion(self._model, moved) if moved else {}
        finally:
            self._model._weight_conversions = []
        loader = self._key_map()
        if any(
            loader.place(k).key not in self._state for k in sorted(reverted, key=dot_natural_key)
        ):
            moved, reverted = {}, {}
        return reverted | {self.keys[key]: t for key, t in state.items() if key not in moved}

    def _key_map(self) -> KeyMap:
        return KeyMap(self._state, self._model.base_model_prefix, self._conversions)

    def _stored_key(self, key: str) -> str:
        for stored in (self._known.get(key), rename_source_key(key, self._renamings, [])[0], key):
            if stored is not None and self._leads_to(stored, key):
                return str(stored)
        if rename_source_key(key, [], self._converters)[1]:
            return key  # `plain` has its conversion undone.
        raise ValueError(f"{key} cannot be saved, since transformers would load it elsewhere")

    def _leads_to(self, stored: str, key: str) -> bool:
        place = self._loader.place(stored)
        if key in self._experts:
            return place.module == self._experts[key]
        return place.key == key and not place.steps


def _converts_any(conversion: Any, keys: Collection[str]) -> bool:
    if not isinstance(conversion, WeightConverter):
        return False
    reverse: Any = conversion.reverse_transform()
    return any(reverse.rename_source_key(key)[1] for key in keys)
