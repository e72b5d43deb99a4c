"""The quantization_config of a saved model, as ModelOpt writes it."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from .._library.checkpoint.config import INPUT_CHOICE, Config, section
from .._library.layout import GROUP
from .._library.options import InputChoice

WEIGHT_ONLY = "W4A16_NVFP4"

_FP8_CACHE = {"dynamic": False, "num_bits": 8, "type": "float"}


def source_scheme(config: Config) -> dict[str, Any]:
    """All that a checkpoint's two files say, since transformers saves only config.json."""
    older = dict(section(config.modelopt, "quantization") or config.modelopt)
    if "exclude_modules" in older:
        older["ignore"] = older.pop("exclude_modules")
    if cache := older.get("kv_cache_quant_algo"):
        older["kv_cache_scheme"] = _FP8_CACHE if cache == "FP8" else cache
    own = {key: value for key, value in config.scheme().items() if key != INPUT_CHOICE}
    method = {"quant_method": "modelopt"}
    # Beside hf_quant_config.json, one with no algorithm is of the model that ModelOpt started from.
    return own | older | method if older and "quant_algo" not in own else method | older | own


def formats(keys: Iterable[str]) -> dict[str, str]:
    """The algorithm of each NVFP4 layer among these keys. A layer of experts counts as one."""
    keys = list(keys)
    fixed = {_layer(key) for key in keys if key.endswith("input_scale")}
    layers = sorted({_layer(key) for key in keys if key.endswith("weight_scale_2")})
    return {layer: "NVFP4" if layer in fixed else WEIGHT_ONLY for layer in layers}


def describe(
    tensors: Mapping[str, Tensor], tied: Iterable[str], source: Mapping[str, Any]
) -> dict[str, Any]:
    """`tied` has the keys that are left out of the files, and `source` the cache's settings."""
    layers = formats(tensors)
    plain = [key for key, t in tensors.items() if t.dim() > 1] + list(tied)
    ignore = {_layer(key) for key in plain if key.endswith(".weight") or ".experts." in key}
    scheme = {key: value for key, value in source.items() if key.startswith("kv_cache")}
    scheme |= {"quant_method": "modelopt", "ignore": sorted(ignore - layers.keys())}
    each = {
        name: {"quant_algo": algorithm, "group_size": GROUP} for name, algorithm in layers.items()
    }
    if len(set(layers.values())) > 1:
        return scheme | {"quant_algo": "MIXED_PRECISION", "quantized_layers": each}
    return scheme | next(iter(each.values()))


def input_choices(choices: Mapping[str, InputChoice]) -> dict[str, Any]:
    """What `Config.input_choice` reads: one for the model, or one for each layer that has it."""
    made = {name: choice for name, choice in choices.items() if choice is not None}
    if not made:
        return {}
    return {INPUT_CHOICE: made if len(set(choices.values())) > 1 else next(iter(made.values()))}


def _layer(key: str) -> str:
    return re.sub(r"(?<=\.experts)\..*", "", key.rpartition(".")[0])
