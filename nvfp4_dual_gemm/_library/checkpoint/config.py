"""What a checkpoint says of itself: in config.json, hf_quant_config.json and its files' headers.

Tensors of other schemes can have NVFP4's keys, shapes and dtypes, and none of them shows the gate.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..layout import GROUP

Json = Mapping[str, Any]

# ModelOpt's names. AWQ only rescales the weights; a pre_quant_scale that stays is refused.
_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "NVFP4_AWQ")
_COMPRESSED_FORMATS = ("nvfp4-pack-quantized", "mixed-precision")

# By transformers' names.
ACTIVATIONS = {"silu": "silu", "swish": "silu", "swiglu": "silu"} | dict.fromkeys(
    ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate"), "gelu_tanh"
)
# The first that is set counts. Gemma sets the first two, and means the first.
_ACTIVATION_KEYS = (
    "hidden_activation",
    "mlp_hidden_act",
    "hidden_act",
    "dense_act_fn",
    "activation_function",
)
# Each changes the gate in a way that the kernels lack, or gives each layer its own.
_OTHER_GATE_KEYS = (
    "activation_sparsity_pattern",
    "mlp_multipliers",
    "swiglu_alpha",
    "swiglu_limits",
    "swiglu_limits_shared",
)
_EXPERT_COUNT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts")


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


def _section(parent: Json, key: str) -> Json:
    section = parent.get(key) or {}
    if not isinstance(section, Mapping):
        raise ValueError(f"a checkpoint's {key} must be a JSON object, but is {section!r}")
    return section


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

    scheme = {**scheme, **_section(scheme, "quantization")}
    if scheme.get("quant_method") == "compressed-tensors":
        require("format", scheme.get("format"), *_COMPRESSED_FORMATS)
        transforms = _section(_section(scheme, "transform_config"), "config_groups").values()
        for step in (step for group in transforms for step in group.get("apply", ())):
            # The others, such as a rotation of the input, are not folded into the weights.
            require("each transform at", step.get("location"), "weight_input", "weight_output")
    elif scheme.get("quant_algo") == "MIXED_PRECISION":
        layers = _section(scheme, "quantized_layers")
        for name in layers:
            if any(f"{name}.".startswith(stem) or stem.startswith(f"{name}.") for stem in stems):
                require_scheme(f"{name} in {source}", _section(layers, name))
    else:
        require("quant_algo", scheme.get("quant_algo"), *_ALGORITHMS)
        require("group_size", scheme.get("group_size"), GROUP)
        if scheme.get("quant_algo") is None:
            require("quant_method", scheme.get("quant_method"), "modelopt", "compressed-tensors")


@dataclass(frozen=True)
class Config:
    """The two files beside a checkpoint. One that is absent is empty."""

    model: Json
    modelopt: Json

    @classmethod
    def read(cls, folder: Path) -> Config:
        files = folder / "config.json", folder / "hf_quant_config.json"
        return cls(*(read_json(f) if f.exists() or f.is_symlink() else {} for f in files))

    def require_nvfp4(self, *stems: str) -> None:
        require_scheme("hf_quant_config.json", self.modelopt, *stems)
        for model in (self.model, _section(self.model, "text_config")):
            scheme = _section(model, "quantization_config")
            # ModelOpt can leave behind the config of an FP8 model that it started from.
            if not (self.modelopt and scheme.get("quant_method") == "fp8"):
                require_scheme("config.json", scheme, *stems)

    def gate(
        self, prefix: str, activation: str | None, limit: float | None
    ) -> tuple[str, float | None]:
        """The activation and the limit of the layer at `prefix`, for each that is None."""
        model = self._tower(prefix)
        if limit is None:
            limit = model.get("swiglu_limit") or None
            if not isinstance(limit, int | float | None):
                raise ValueError(f"config.json's swiglu_limit must be a number, but is {limit!r}")
        if activation is not None:
            return activation, limit

        advice = "If you know this layer's gate, pass `activation` and `limit`"
        for key in _OTHER_GATE_KEYS:
            value, neutral = model.get(key), 1 if key == "mlp_multipliers" else 0
            if any(
                v not in (None, neutral) for v in (value if isinstance(value, list) else [value])
            ):
                raise ValueError(
                    f"config.json has {key} = {value}, which changes the gate. {advice}"
                )
        if model.get("model_type") == "gpt_oss":
            raise ValueError("config.json has model_type gpt_oss, whose gate is not supported")
        key = next((key for key in _ACTIVATION_KEYS if model.get(key)), "")
        name = str(model[key]).lower() if key else "silu"
        if name not in ACTIVATIONS:
            raise ValueError(
                f"config.json must have SiLU or tanh GELU as {key}, but has {name!r}. {advice}"
            )
        return ACTIVATIONS[name], limit

    def require_expert_count(self, prefix: str, count: int) -> None:
        """An expert that is missing would go unnoticed, since an id out of range adds nothing."""
        model = self._tower(prefix)
        key = next((key for key in _EXPERT_COUNT_KEYS if isinstance(model.get(key), int)), None)
        if key and model[key] != count:
            raise ValueError(f"config.json has {key} = {model[key]}, but {prefix[:-1]} has {count}")

    def _tower(self, prefix: str) -> Json:
        """The settings of the part of a multimodal model in which `prefix` lies."""
        for words, key in (("vision visual", "vision_config"), ("audio", "audio_config")):
            if key in self.model and any(word in prefix for word in words.split()):
                return _section(self.model, key)
        inner = (_section(self.model, key) for key in ("text_config", "llm_config"))
        return {**self.model, **next(filter(None, inner), {})}
