"""The gate of a layer, from config.json.

No tensor shows it, and a model's code may scale or clamp it without a word in the config. So a gate
is taken from a config only if its model type is known to have a plain one. A test holds each type
here to its code in transformers.
"""

import re
from typing import NamedTuple

from .config import Config, Json


class _Family(NamedTuple):
    """Model types whose MLPs and experts are down(activation(gate(x)) * up(x)) and no more."""

    keys: tuple[str, ...]  # Those that name the activation. The first that is set counts.
    default: str | None
    limit: float | None = None  # The default of swiglu_limit, in a family that has it.
    clamps_mlps: bool = True  # Or only routed experts.


_SILU_TYPES = """
    afmoe axk1 axk2 bailing_hybrid bamba beam cohere cohere2 cohere2_moe cwm deepseek_v2 deepseek_v3
    deepseek_v32 diffllama dots1 ernie4_5 ernie4_5_moe ernie4_5_vl_moe_text exaone exaone4
    exaone_moe falcon_h1 flex_olmo flint glm glm4 glm4_moe glm4_moe_lite glm4v_moe_text glm4v_text
    glm_moe_dsa glm_ocr_text granite granite_docling_text granite_swa granitemoe granitemoe_swa
    granitemoehybrid granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax
    internlm3 iquestcoder jamba kimi_k2 kimi_linear kolibri1 kolibri1_1 laguna lara_mini llama
    llama4_text longcat_flash mellum mimo_v2_flash minicpm3 minicpm5_moe minimax minimax_m2
    ministral ministral3 mistral mistral4 mistral_large4_text mixtral mllama_text_model olmo olmo2
    olmo3 olmo_hybrid olmoe paddleocr_vl_text param2moe phi3 phimoe qwen2 qwen2_5_omni_text
    qwen2_5_vl_text qwen2_moe qwen2_vl_text qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next
    qwen3_omni_moe_text qwen3_vl_moe_text qwen3_vl_text qwen4_moe_text qwen4_text sarvam_mla
    sarvam_moe seed_oss smollm3 solar_open stablelm step3p5 unlimited_ocr_text youtu
"""
_GEMMA_TYPES = "gemma2 gemma3_text gemma4_text gemma4_unified_text t5gemma2_decoder vaultgemma"
FAMILIES = {
    **dict.fromkeys(_SILU_TYPES.split(), _Family(("hidden_act",), "silu")),
    **dict.fromkeys(_GEMMA_TYPES.split(), _Family(("hidden_activation",), "gelu_new")),
    **dict.fromkeys(("lfm2", "lfm2_moe", "lfm3"), _Family((), "silu")),
    **dict.fromkeys(("deepseek_v4", "glm5_next_text"), _Family((), "silu", 10)),
    **dict.fromkeys(("hy_v4", "hy_v4_vl_text"), _Family((), "silu", 10, clamps_mlps=False)),
    "gemma": _Family(("hidden_activation", "hidden_act"), "gelu_new"),
    "nemotron_h": _Family(("mlp_hidden_act",), "relu2"),  # Its experts have no gate.
}
# A config written by hand has no model type. It may hold only these keys, and sizes.
_UNTYPED = _Family(("hidden_activation", "mlp_hidden_act", "hidden_act"), None)
_UNTYPED_KEYS = re.compile(r"^(swiglu_limit|num_.*|n_.*|.*_size|.*_config|.*dtype)$")

# By transformers' names.
ACTIVATIONS = {"silu": "silu", "swish": "silu", "swiglu": "silu", "relu2": "relu2"} | dict.fromkeys(
    ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate"), "gelu_tanh"
)
# Some of the types above take options such as these, and a fork of any may add one. The first line
# passes over those that set a loss, a size or the weight of a residual.
_GATE_OPTION = re.compile(
    r"^(?!.*(loss|_dim_|_factor$|use_swiglu$))"
    r".*(glu|clamp|(mlp|ffn|moe|expert|gate|act).*(limit|clip|alpha|beta|multiplier|sparsity))"
)
_LANGUAGE_LAYER = re.compile(r"((language_model|text_model|llm|model|backbone|mtp)\.)*layers\.")


def read_gate(
    config: Config, prefix: str, activation: str | None, limit: float | None, *, experts: bool
) -> tuple[str, float | None]:
    """The activation and the limit of the layer at `prefix`, for each that is None."""
    if activation is not None and limit is not None:
        return activation, limit
    model = config.language_model()
    kind = model.get("model_type")
    family = FAMILIES.get(f"{kind}", FAMILIES.get(f"{kind}_text")) if kind else _UNTYPED
    unknown = f"config.json has model_type {kind}, whose gate is not known to be plain"
    if config.has_towers() and not _LANGUAGE_LAYER.match(prefix):
        family, unknown = None, f"{prefix[:-1]} is not known to be part of the language model"

    takes_limit = family is not None and (family is _UNTYPED or family.limit is not None)
    for key, value in model.items():
        is_option = _GATE_OPTION.search(key) and not (key == "swiglu_limit" and takes_limit)
        if is_option and not _is_neutral(key, value):
            raise ValueError(
                f"config.json has {key} = {value}, which may change the gate. If you know this "
                "layer's, pass `activation` and `limit`, which is math.inf for no clamp"
            )
    if activation is None:
        if family is None:
            raise _refusal(unknown)
        activation = _activation(model, family, experts)
    if limit is None and family and (family.clamps_mlps or experts or ".experts." in prefix):
        limit = model.get("swiglu_limit", family.limit) or None
        if not isinstance(limit, int | float | None):
            raise ValueError(f"config.json's swiglu_limit must be a number, but is {limit!r}")
    return activation, limit


def _activation(model: Json, family: _Family, experts: bool) -> str:
    if family is _UNTYPED:
        for key, value in model.items():
            if not (key in family.keys or _UNTYPED_KEYS.match(key) or _is_neutral(key, value)):
                raise _refusal(f"config.json has {key}, and no model_type to give it a meaning")
    elif not family.keys and model.get("hidden_act", "silu") != "silu":
        raise _refusal(f"config.json must have silu as hidden_act, but has {model['hidden_act']}")

    key = next((key for key in family.keys if model.get(key)), "")
    name = str(model[key]).lower() if key else family.default
    if name is None:
        raise _refusal("no config.json beside the checkpoint names its gate")
    if name == "gelu" and family is FAMILIES["gemma"]:  # The first Gemma's config misnames it.
        name = "gelu_new"
    ungated = experts and (family is _UNTYPED or family.default == "relu2")
    if name not in ACTIVATIONS or (name == "relu2" and not ungated):
        raise _refusal(f"config.json must have SiLU or tanh GELU as {key}, but has {name!r}")
    return ACTIVATIONS[name]


def _is_neutral(key: str, value: object) -> bool:
    neutral = 1 if "multiplier" in key else 0
    return all(v in (None, neutral) for v in (value if isinstance(value, list) else [value]))


def _refusal(cause: str) -> ValueError:
    return ValueError(
        f'{cause}. If you know this layer\'s gate, pass `activation`, such as "silu" or '
        '"gelu_tanh", and `limit` if it clamps'
    )
