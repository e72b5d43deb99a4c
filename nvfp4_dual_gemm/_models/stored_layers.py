"""Has transformers load a checkpoint's quantised layers just as they are stored.

A quantised module's parameters give way to one buffer, a slot, for each of its tensors in the
files. transformers then sizes, places and fills the slots like any other state, and none of the
model's own conversions, which expect 16-bit weights, sees them. The tensors decide what is
quantised, since lists of excluded layers are often incomplete or use other names.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightRenaming,
    dot_natural_key,
)

from .._library.checkpoint.tensors import is_unused
from .experts_interface import has_plain_experts, is_experts
from .key_places import KeyMap, Place

_REPLACED = "weight", "bias", "gate_up_proj", "up_proj", "down_proj"  # Others load as usual.
_STACKING = MergeModulelist, Concatenate, Transpose  # How 16-bit experts become a module's stacks.


@dataclass
class StoredLayer:
    """A linear layer, an embedding or a layer of experts."""

    name: str  # In the model.
    prefix: str  # In the checkpoint, with its dot.
    tensors: dict[str, Tensor] = field(default_factory=dict)  # In the files, by key.

    def slots(self) -> dict[str, str]:
        return {key: f"slot_{number}" for number, key in enumerate(self.tensors)}

    def make_slots(self, model: nn.Module) -> None:
        module = model.get_submodule(self.name)
        for name in dict(module.named_parameters()).keys() & _REPLACED:
            take_out_of_state(module, name)
        for key, slot in self.slots().items():
            module.register_buffer(slot, self.tensors[key].to("meta"))

    def empty_slots(self, model: nn.Module) -> tuple[dict[str, Tensor], bool]:
        """The loaded tensors, and whether a rule that keeps this layer in fp32 widened them."""
        module, loaded, widened = model.get_submodule(self.name), {}, False
        for key, slot in self.slots().items():
            tensor, dtype = getattr(module, slot), self.tensors[key].dtype
            widened |= tensor.dtype == torch.float32 != dtype
            loaded[key] = tensor.to(dtype)
            delattr(module, slot)
        return loaded, widened


def take_out_of_state(module: nn.Module, name: str) -> None:
    """Nothing is loaded into the parameter, but its shape can still be read."""
    parameter = getattr(module, name)
    delattr(module, name)
    setattr(module, name, parameter.detach())


class IntoSlots(WeightRenaming):
    """Runs after the model's own renamings. It never counts as used, so saving does not undo it."""

    def __init__(self, layers: Sequence[StoredLayer], keys: KeyMap) -> None:
        super().__init__("quantised", "slot")
        self.slots = {
            keys.renamed(key): f"{layer.name}.{slot}"
            for layer in layers
            for key, slot in layer.slots().items()
        }

    def rename_source_key(self, source_key: str) -> tuple[str, None]:
        return self.slots.get(source_key, source_key), None


def find_places(tensors: Mapping[str, Tensor], keys: KeyMap) -> dict[str, Place]:
    """Renamings are written for weights, so a scale goes where the weight beside it would."""
    places, weights = {}, {}
    for key in sorted(tensors, key=dot_natural_key):
        stem, _, leaf = key.rpartition(".")
        if stem not in weights:
            weights[stem] = keys.place(f"{stem}.weight")
        places[key] = place = weights[stem] if leaf == "weight" else keys.place(key)
        if place.key not in keys.state and stem:
            beside = weights[stem]
            places[key] = beside._replace(rest=re.sub(r"\w+$", leaf, beside.rest))
    return places


def find_layers(
    model: nn.Module, tensors: Mapping[str, Tensor], places: Mapping[str, Place]
) -> list[StoredLayer]:
    """The modules whose tensors transformers cannot load as they are."""
    state, modules = model.state_dict(), dict(model.named_modules(remove_duplicate=False))
    keys_of: dict[str, list[str]] = {}
    for key, place in places.items():
        if place.key in state or not is_unused(key):
            keys_of.setdefault(place.module, []).append(key)

    layers = []
    for name, keys in keys_of.items():
        module = modules[name]
        odd = [k for k in keys if _is_odd(module, k, tensors[k], state.get(places[k].key))]
        if odd:
            keys = [k for k in keys if places[k].key not in state or places[k].rest in _REPLACED]
            _require_loadable(odd[0], module, [step for k in keys for step in places[k].steps])
            prefix = odd[0].rsplit(".", places[odd[0]].depth)[0] + "."
            if outside := [key for key in keys if not key.startswith(prefix)]:
                raise ValueError(f"{outside[0]} and {odd[0]} are both stored for {name}")
            layers.append(StoredLayer(name, prefix, {key: tensors[key] for key in keys}))
    return layers


def _is_odd(module: nn.Module, key: str, tensor: Tensor, target: Tensor | None) -> bool:
    def is_plain(t: Tensor) -> bool:
        return t.is_floating_point() and t.itemsize > 1

    if target is not None:
        return is_plain(target) and not is_plain(tensor)
    if is_experts(module):  # ModelOpt stores even 16-bit ones apart, which a model may not expect.
        return not key.endswith("input_scale")
    return isinstance(module, nn.Linear | nn.Embedding) and not is_plain(tensor)


def _require_loadable(key: str, module: nn.Module, steps: Sequence[Any]) -> None:
    stem, kind = key.rpartition(".")[0], type(module).__name__
    if is_experts(module):
        if not has_plain_experts(module):
            raise ValueError(
                f"{stem} is quantised, but {kind} has biases, norms or transposed weights, "
                "which are not supported"
            )
        steps = [step for step in steps if not isinstance(step, _STACKING)]
    elif not isinstance(module, nn.Linear | nn.Embedding) or next(module.children(), None):
        raise ValueError(
            f"{stem} is quantised, so it must be a linear layer, an embedding or experts with "
            f"transformers' interface, but belongs to a {kind}"
        )
    if steps:
        raise ValueError(
            f"{stem} is quantised, but this model rearranges it while loading "
            f"({type(steps[0]).__name__}), which is not supported"
        )
