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
        places = [self._innermost(converted, steps)]
        places += [self._innermost(path, ()) for path in (renamed, key) if path != converted]
        return max(places, key=lambda place: (place.key in self.state, _depth(place)))

    def _innermost(self, path: str, steps: Sequence[Any]) -> Place:
        """The checkpoint may be of the backbone alone, or the model may be."""
        places = []
        for whole in (path, self._base + path, path.removeprefix(self._base)):
            module = whole.rpartition(".")[0]
            while module and module not in self._modules:
                module = module.rpartition(".")[0]
            places.append(Place(module, whole.removeprefix(module).lstrip("."), steps))
        return max(places, key=lambda place: (place.key in self.state, _depth(place)))


def copies(conversions: Sequence[Any], kind: type) -> list[Any]:
    """A conversion remembers that it matched."""
    return [copy.deepcopy(c) for c in conversions if isinstance(c, kind)]


def _depth(place: Place) -> int:
    return place.module.count(".") + bool(place.module)
