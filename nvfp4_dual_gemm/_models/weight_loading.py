"""One load of a checkpoint into a model, in the steps at which transformers calls a quantizer."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from .._library.checkpoint import files
from .._library.checkpoint.config import Config
from .._library.checkpoint.tensors import is_unused
from .._library.options import InputChoice
from . import schemes, ties
from .expanding import is_packed
from .key_places import KeyMap, Place
from .origin import Origin
from .restoring import Restorer
from .stored_layers import IntoSlots, StoredLayer, find_layers, find_places


class WeightLoading:
    """Takes the list of files that transformers will load, and puts the checkpoint's in it."""

    def __init__(self, model: Any, scheme: Mapping[str, Any], paths: list[str] | None) -> None:
        if not paths or not all(str(path).endswith(".safetensors") for path in paths):
            raise ValueError(f"an NVFP4 checkpoint must be safetensors files, but is {paths}")
        folder, chosen = Path(paths[0]).parent, files.complete([Path(path) for path in paths])
        paths[:] = map(str, chosen)

        self._model, self._tensors = model, files.read(chosen)
        self._config = Config({"quantization_config": scheme}, Config.read(folder).modelopt)
        self._config.require_nvfp4()
        self._origin = Origin(schemes.source_scheme(self._config), schemes.formats(self._tensors))
        self.layers: list[StoredLayer] = []

    def make_room(self, conversions: Sequence[Any]) -> list[Any]:
        """Only the conversions tell which module a key belongs to. Returns those to load with."""
        model, state = self._model, self._model.state_dict().keys()
        places = find_places(self._tensors, KeyMap(state, model.base_model_prefix, conversions))
        self.layers = find_layers(model, self._tensors, places)
        packed = [layer.prefix for layer in self.layers if is_packed(layer.tensors)]
        if not packed:
            raise ValueError(f"the checkpoint holds no NVFP4 layer of a {type(model).__name__}")
        self._config.require_nvfp4(*packed)
        self._note_the_rest(places, state)

        names = {layer.name for layer in self.layers}
        quantised = {key for key in state if key.rpartition(".")[0] in names}
        stored = {place.key for place in places.values()}
        stored |= {key for key in quantised if not key.endswith("bias")}
        self._followers = ties.untie(model, quantised, stored)
        for layer in self.layers:
            layer.make_slots(model)
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        model._adjust_missing_and_unexpected_keys = self._take_report
        keys = KeyMap(state, model.base_model_prefix, conversions)
        return [*conversions, IntoSlots(self.layers, keys)]

    def finish(self, quantize_input: InputChoice) -> Origin:
        model = self._model
        for name, shape in self._shapes.items():  # transformers 5.17 does not look.
            if (found := model.get_parameter(name).shape) != shape:
                raise ValueError(
                    f"{name} must be {tuple(shape)} in this model, but is {tuple(found)}"
                )
        restorer = Restorer(model, self._config, self._origin, self._followers, quantize_input)
        for layer in self.layers:
            restorer.restore(layer)
        ties.retie(model, self._followers)
        restorer.report()
        torch.cuda.empty_cache()  # The slots' memory, which for experts is the model's size again.
        return self._origin

    def _note_the_rest(self, places: Mapping[str, Place], state: Any) -> None:
        """Each other key is a plain weight's, or else that of a tensor that is only kept."""
        taken = {key for layer in self.layers for key in layer.tensors}
        others = _other_parts(self._model, places.values())
        self._strays: dict[str, str] = {}  # By the key that each would have in the model.
        for key, place in places.items():
            if key in taken or (place.key in state and place.steps):
                continue
            self._origin.keys[place.key] = key
            if place.key not in state:
                tensor = self._tensors[key]
                self._origin.unused[key] = tensor.clone() if _is_harmless(key) else tensor
                if not (_is_harmless(key) or _part(place) in others):
                    self._strays[place.key] = key

    def _take_report(self, report: Any) -> None:
        """transformers only warns of what is missing or left over, and tells no quantizer.

        So this stands in for the method that drops, from its report, the keys that a model expects.
        """
        del self._model._adjust_missing_and_unexpected_keys
        drop_expected = self._model._adjust_missing_and_unexpected_keys
        reported = {key for key in report.unexpected_keys if not _is_harmless(key)}
        report.unexpected_keys = {*self._strays, *self._strays.values()}
        drop_expected(report)
        left = report.unexpected_keys
        if strays := [key for own, key in self._strays.items() if {own, key} <= left]:
            raise ValueError(f"{strays[0]} is no part of this model, and cannot be ignored")
        report.unexpected_keys = reported
        drop_expected(report)

        if unloaded := sorted([*report.missing_keys, *(m[0] for m in report.mismatched_keys)]):
            more = f" and {len(unloaded) - 1} more" * (len(unloaded) > 1)
            report.mismatched_keys = set()  # Or transformers raises an error of its own.
            raise ValueError(f"the checkpoint lacks {unloaded[0]}{more}, in this model's shape")


def _is_harmless(key: str) -> bool:
    """A layer that is not quantised has no use for an input factor."""
    return is_unused(key) or key.endswith(("input_scale", "input_global_scale"))


def _part(place: Place) -> tuple[str, str]:
    return place.module, place.rest.partition(".")[0]


def _other_parts(model: nn.Module, places: Iterable[Place]) -> set[tuple[str, str]]:
    """Whole layers, towers and heads, which a model can do without, as it does a draft head."""
    modules = dict(model.named_modules(remove_duplicate=False))
    return {
        _part(place)
        for place in places
        if isinstance(modules[place.module], PreTrainedModel | nn.ModuleList)
        and (place.depth > 2 or re.match(r"\w*(head|score|classifier)", place.rest))
    }
