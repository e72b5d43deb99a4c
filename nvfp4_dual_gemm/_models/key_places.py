"""Where each key of a checkpoint belongs in a model, by the rules that transformers loads with."""

import copy
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key


class Place(NamedTuple):
    """The innermost module on a key's path."""

    module: str
    rest: str  # The path beneath that module.
    steps: Sequence[Any]  # What transformers would do to the tensor, such as split or permute it.
    depth: int  # How many of the stored key's names lie beneath that module.

    @property
    def key(self) -> str:
        return f"{self.module}.{self.rest}".lstrip(".")


class KeyMap:
    """Ask in the order of `dot_natural_key`, since some renamings depend on the keys before."""

    def __init__(self, state: Collection[str], base: str, conversions: Sequence[Any]) -> None:
        self.state, self._base = state, base + "."
        self._modules = {key[:i] for key in state for i, c in enumerate(key) if c == "."}
        self._renamings = copies(conversions, WeightRenaming)
        self._converters = copies(conversions, WeightConverter)

    def renamed(self, key: str) -> str:
        return str(rename_source_key(key, self._renamings, [])[0])

    def place(self, key: str) -> Place:
        """A key that no renaming leads into the model may be in the model's own names."""
        renamed = self.renamed(key)
        converted, pattern = rename_source_key(renamed, [], self._converters)
        steps = [
            op for c in self._converters if pattern in c.source_patterns for op in c.operations
        ]
        place, *others = (self._innermost(path) for path in (converted, renamed, key))
        if others[0].module == place.module:  # A conversion may join many keys into one.
            place = place._replace(depth=others[0].depth)
        return max(place._replace(steps=steps), *others, key=self._fit)

    def _innermost(self, path: str) -> Place:
        """The checkpoint may be of the backbone alone, or the model may be."""
        places = []
        for whole in (path, self._base + path, path.removeprefix(self._base)):
            module = whole.rpartition(".")[0]
            while module and module not in self._modules:
                module = module.rpartition(".")[0]
            rest = whole.removeprefix(module).lstrip(".")
            places.append(Place(module, rest, (), rest.count(".") + 1))
        return max(places, key=self._fit)

    def _fit(self, place: Place) -> tuple[bool, int]:
        return place.key in self.state, place.module.count(".") + bool(place.module)


def copies(conversions: Sequence[Any], kind: type) -> list[Any]:
    """A conversion remembers that it matched."""
    return [copy.deepcopy(c) for c in conversions if isinstance(c, kind)]
