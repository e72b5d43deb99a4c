"""Makes room in an empty model for a checkpoint's quantised tensors, just as they are stored.

A quantised module's parameters give way to one buffer, a slot, for each of its tensors in the
files. transformers then sizes, places and fills the slots like any other state, and none of the
model's own conversions, which expect 16-bit weights, sees them. The tensors decide what is
quantised, since lists of excluded layers are often incomplete or use other names.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)
from transformers.modeling_utils import load_state_dict

from .._library.checkpoint.config import read_json, require_plain_header
from .forms import has_plain_experts, is_experts

# Factors for a quantised attention cache. Ours stays 16-bit.
CACHE_FACTORS = r"\.[qkv]_(scale|bias|zero_point)$"
_OF_AN_EXPERT = r"\.\d+\.\w+$"


@dataclass
class StoredLayer:
    """A linear layer, an embedding or a layer of experts."""

    name: str  # In the model.
    prefix: str  # In the checkpoint, with its dot.
    tensors: dict[str, Tensor] = field(default_factory=dict)  # By key, on the meta device.

    def slots(self) -> dict[str, str]:
        return {key: f"slot_{number}" for number, key in enumerate(self.tensors)}

    def make_slots(self, model: nn.Module) -> None:
        module = model.get_submodule(self.name)
        for name, parameter in list(module.named_parameters()):
            delattr(module, name)
            setattr(module, name, parameter.detach())  # No longer state, but its shape is read.
        for key, slot in self.slots().items():
            module.register_buffer(slot, self.tensors[key])

    def empty_slots(self, model: nn.Module) -> dict[str, Tensor]:
        """Takes the loaded tensors out. A rule that keeps a layer in fp32 may have widened them."""
        module, loaded = model.get_submodule(self.name), {}
        for key, slot in self.slots().items():
            loaded[key] = getattr(module, slot).to(self.tensors[key].dtype)
            delattr(module, slot)
        return loaded


class IntoSlots(WeightRenaming):
    """Runs after the model's own renamings. It never counts as used, so saving does not undo it."""

    def __init__(self, layers: Sequence[StoredLayer], conversions: Sequence[Any]) -> None:
        super().__init__("quantised", "slot")
        renamings = _copies(conversions, WeightRenaming)
        self.slots = {
            rename_source_key(key, renamings, [])[0]: f"{layer.name}.{slot}"
            for layer in layers
            for key, slot in layer.slots().items()
        }

    def rename_source_key(self, source_key: str) -> tuple[str, None]:
        return self.slots.get(source_key, source_key), None


def read_headers(files: Sequence[str] | None) -> dict[str, Tensor]:
    """Every tensor of a checkpoint, on the meta device."""
    if not files or not all(str(file).endswith(".safetensors") for file in files):
        raise ValueError(f"an NVFP4 checkpoint must be safetensors files, but is {files}")
    tensors: dict[str, Tensor] = {}
    for file in map(Path, files):
        try:
            with safe_open(file, framework="pt") as opened:
                require_plain_header(file, opened.metadata())
        except SafetensorError as error:
            raise ValueError(f"{file} is truncated or is not a safetensors file: {error}") from None
        found = load_state_dict(str(file), map_location="meta")
        if twice := found.keys() & tensors.keys():
            raise ValueError(f"{min(twice)} is in {file} and in another file")
        tensors |= found
    names, index = {Path(file).name for file in files}, file.parent / "model.safetensors.index.json"
    for key, home in (read_json(index)["weight_map"] if index.exists() else {}).items():
        if home in names and key not in tensors:
            raise ValueError(f"the index lists {key} in {home}, which lacks it")
    return tensors


def quantised_layers(
    model: Any, tensors: Mapping[str, Tensor], conversions: Sequence[Any]
) -> list[StoredLayer]:
    """The modules of `model` for which the checkpoint holds anything but plain weights."""
    modules, base = dict(model.named_modules()), model.base_model_prefix + "."
    renamings, converters = (_copies(conversions, k) for k in (WeightRenaming, WeightConverter))
    by_stem: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if not re.search(CACHE_FACTORS, key):
            by_stem[key.rpartition(".")[0]][key] = tensor

    layers: dict[str, StoredLayer] = {}
    quantised: dict[str, None] = {}
    for stem, stored in by_stem.items():
        renamed, pattern = rename_source_key(f"{stem}.weight", renamings, converters)
        path = renamed.rpartition(".")[0]
        paths = path, re.sub(_OF_AN_EXPERT, "", path)
        names = (n for p in paths for n in (p, base + p, p.removeprefix(base)) if n in modules)
        name = next(names, None)
        if name is None or isinstance(modules[name], nn.ModuleList):
            continue  # transformers reports it, or ignores it as the model says.
        module = modules[name]
        prefix = (re.sub(_OF_AN_EXPERT, "", stem) if is_experts(module) else stem) + "."
        layer = layers.setdefault(name, StoredLayer(name, prefix))
        layer.tensors |= stored
        if not _is_plain(module, stored):
            steps = [op for c in converters if pattern in c.source_patterns for op in c.operations]
            _require_loadable(stem, module, steps)
            quantised[name] = None
    return [layers[name] for name in quantised]


def _copies(conversions: Sequence[Any], kind: type) -> list[Any]:
    """A conversion remembers that it matched, and saving then undoes it."""
    return [copy.deepcopy(c) for c in conversions if isinstance(c, kind)]


def _is_plain(module: nn.Module, stored: Mapping[str, Tensor]) -> bool:
    leaves = {key.rpartition(".")[2]: tensor for key, tensor in stored.items()}
    extras = leaves.keys() - {"weight", "bias", "input_scale"} - set(dir(module))
    if is_experts(module) or isinstance(module, nn.Linear | nn.Embedding):
        return not extras and all(t.is_floating_point() and t.itemsize > 1 for t in leaves.values())
    narrow = "weight" in leaves and leaves["weight"].itemsize == 1
    return not narrow and not any("weight_scale" in leaf for leaf in extras)


def _require_loadable(stem: str, module: nn.Module, steps: Sequence[Any]) -> None:
    kind = type(module).__name__
    if is_experts(module):
        if not has_plain_experts(module):
            raise ValueError(
                f"{stem} is quantised, but {kind} has biases, norms or transposed weights, "
                "which are not supported"
            )
        steps = [step for step in steps if not isinstance(step, MergeModulelist | Concatenate)]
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
