"""What can be timed. A case is a model and an engine, and a new one of either is a row here."""

from typing import Any, NamedTuple

Json = dict[str, Any]


class Model(NamedTuple):
    title: str
    weights_in_a_layer: float
    config: Json


class Engine(NamedTuple):
    title: str
    bits: float
    scheme: Json | None  # The checkpoint's quantization_config.
    options: Json  # For vllm.LLM.


MODELS = {
    "llama": Model(
        "Llama-3-8B",
        218e6,
        {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": 128256,
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
        },
    ),
    "qwen": Model(
        "Qwen3-30B-A3B",
        623e6,
        {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "vocab_size": 151936,
            "hidden_size": 2048,
            "moe_intermediate_size": 768,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "norm_topk_prob": True,
            "num_hidden_layers": 48,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "head_dim": 128,
        },
    ),
}

_UNQUANTISED = ["lm_head", *(f"model.layers.{index}.mlp.gate" for index in range(48))]
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": _UNQUANTISED}
_NVFP4 = {
    "quant_method": "modelopt",
    "quant_algo": "W4A16_NVFP4",
    "ignore": ["lm_head", "*.mlp.gate"],
}
_OURS = {"quantization": "nvfp4_dual_gemm"}
_ALLOW_FP8 = {"additional_config": {"nvfp4_quantize_input": "fp8"}}
_HUMMING = {"kernel_config": {"linear_backend": "humming", "moe_backend": "humming"}}

ENGINES = {
    "ours": Engine("NVFP4, ours", 4.5, _NVFP4, _OURS),
    "ours_fp8": Engine("NVFP4, ours, FP8 allowed", 4.5, _NVFP4, _OURS | _ALLOW_FP8),
    "humming": Engine("NVFP4, Humming", 4.5, _NVFP4, _HUMMING),
    "fp8": Engine("FP8", 8, _FP8, {}),
    "bf16": Engine("bf16", 16, None, {}),
}
SEQUENCES = 1, 16, 64
LONG_PROMPT = 2048
CACHE_BYTES = 3 * 2**30


class Case(NamedTuple):
    name: str
    config: Json
    options: Json
    bytes: float  # About what it takes of the GPU.

    @classmethod
    def named(cls, name: str) -> "Case":
        """MODEL-ENGINE, or MODEL-ENGINE-LAYERS for only the first layers."""
        model_name, engine_name, *fewer = name.split("-")
        model, engine = MODELS[model_name], ENGINES[engine_name]
        config: Json = model.config | {"dtype": "bfloat16", "max_position_embeddings": 8192}
        if fewer:
            config["num_hidden_layers"] = int(*fewer)
        if engine.scheme:
            config["quantization_config"] = engine.scheme
        layers = config["num_hidden_layers"] * model.weights_in_a_layer * engine.bits / 8
        ends = 4 * config["vocab_size"] * config["hidden_size"]
        return cls(name, config, engine.options, layers + ends + CACHE_BYTES + 2.5e9)
