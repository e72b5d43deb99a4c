"""What a checkpoint says of itself: in config.json, hf_quant_config.json and its files' headers.

Tensors of other schemes can have NVFP4's keys, shapes and dtypes.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from ..layout import GROUP
from ..options import InputChoice

Json = Mapping[str, Any]

INPUT_CHOICE = "quantize_input"  # Our own key in a saved model's quantization_config.

# ModelOpt's names. AWQ only rescales the weights; a pre_quant_scale that stays is refused.
_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "NVFP4_AWQ")
_COMPRESSED_FORMATS = ("nvfp4-pack-quantized", "mixed-precision")

_LAYER_KEYS = ("quant_algo", "group_size", "pre_quant_scale")  # In quantized_layers.
_EXPERT_COUNT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")


def read_json(file: Path) -> Json:
    return _object(file, file.read_bytes())


def _object(source: object, text: str | bytes) -> Json:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{source} is truncated or is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{source} must hold a JSON object, but holds a {type(value).__name__}")
    return value


def section(parent: Json, key: str) -> Json:
    inner = parent.get(key) or {}
    if not isinstance(inner, Mapping):
        raise ValueError(f"a checkpoint's {key} must be a JSON object, but is {inner!r}")
    return inner


def require_plain_header(file: Path, header: Mapping[str, str] | None) -> None:
    header = header or {}
    if "_quantization_metadata" in header:
        raise ValueError(
            f"{file} has _quantization_metadata in its header, so it is in ComfyUI's layout, "
            "whose codes and scales lie in another order"
        )
    if "quantization_config" in header:
        source = f"the header of {file}"
        require_scheme(source, _object(source, header["quantization_config"]))


def require_scheme(source: str, scheme: Json, *stems: str) -> None:
    """Refuses a quantisation config under which the layers at `stems` are not plain NVFP4."""

    def require(key: str, value: object, *allowed: object) -> None:
        if value not in (None, *allowed):
            wanted = " or ".join(map(str, allowed))
            raise ValueError(f"{source} must have {key} {wanted}, but has {value!r}")

    scheme = {**scheme, **section(scheme, "quantization")}
    if scheme.get("quant_method") == "compressed-tensors":
        require("format", scheme.get("format"), *_COMPRESSED_FORMATS)
        transforms = section(section(scheme, "transform_config"), "config_groups").values()
        for step in (step for group in transforms for step in group.get("apply", ())):
            # The others, such as a rotation of the input, are not folded into the weights.
            require("each transform at", step.get("location"), "weight_input", "weight_output")
    elif scheme.get("quant_algo") == "MIXED_PRECISION":
        layers, owners = section(scheme, "quantized_layers"), set(stems)
        around = {name for stem in stems for name in _prefixes(stem)}
        for name in layers:
            if f"{name}." in around or not owners.isdisjoint(_prefixes(f"{name}.")):
                layer = section(layers, name)
                require_scheme(f"{name} in {source}", layer)
                if others := [key for key in layer if key not in _LAYER_KEYS and layer[key]]:
                    raise ValueError(f"{name} in {source} has {others[0]}, which NVFP4 has not")
    else:
        require("quant_algo", scheme.get("quant_algo"), *_ALGORITHMS)
        require("group_size", scheme.get("group_size"), GROUP)
        if scheme.get("quant_algo") is None:
            require("quant_method", scheme.get("quant_method"), "modelopt", "compressed-tensors")


def _prefixes(stem: str) -> list[str]:
    """Of "a.b.", these are "", "a." and itself."""
    return ["", *accumulate(name + "." for name in stem.split(".")[:-1])]


@dataclass(frozen=True)
class Config:
    """The two files beside a checkpoint. One that is absent is empty."""

    model: Json
    modelopt: Json

    @classmethod
    def read(cls, folder: Path) -> Config:
        files = folder / "config.json", folder / "hf_quant_config.json"
        return cls(*(read_json(f) if f.exists() or f.is_symlink() else {} for f in files))

    def scheme(self) -> Json:
        """config.json's quantization_config."""
        schemes = (section(m, "quantization_config") for m in (self.model, self._text_config()))
        return next(filter(None, schemes), {})

    def input_choice(self, prefix: str | tuple[str, ...], choice: InputChoice) -> InputChoice:
        """The caller's `choice`, or else the one that was saved for the layer at `prefix`."""
        saved = self.scheme().get(INPUT_CHOICE) if choice is None else choice
        if isinstance(saved, Mapping):
            return next((saved[name] for name in saved if f"{name}.".startswith(prefix)), None)
        return saved

    def require_nvfp4(self, *stems: str) -> None:
        require_scheme("hf_quant_config.json", self.modelopt, *stems)
        for model in (self.model, self._text_config()):
            scheme = section(model, "quantization_config")
            # ModelOpt can leave behind the config of an FP8 model that it started from.
            if not (self.modelopt and scheme.get("quant_method") == "fp8"):
                require_scheme("config.json", scheme, *stems)

    def require_expert_count(self, prefix: str, count: int) -> None:
        """An expert that is missing would go unnoticed, since an id out of range adds nothing."""
        is_tower = re.search("vision|visual|audio", prefix) and self.has_towers()
        model = {} if is_tower else self.language_model()
        key = next((key for key in _EXPERT_COUNT_KEYS if isinstance(model.get(key), int)), None)
        if key and model[key] != count:
            raise ValueError(f"config.json has {key} = {model[key]}, but {prefix[:-1]} has {count}")

    def has_towers(self) -> bool:
        """Whether the model has other parts than a language model, with settings of their own."""
        return bool(self._text_config() or {"vision_config", "audio_config"} & self.model.keys())

    def language_model(self) -> Json:
        return {**self.model, **self._text_config()}

    def _text_config(self) -> Json:
        return section(self.model, "text_config") or section(self.model, "llm_config")
