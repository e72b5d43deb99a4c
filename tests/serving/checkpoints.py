"""Small checkpoints from each producer."""

import json
import re

import torch
from producers import export_compressed
from safetensors.torch import save_file
from small_models import (
    EXPERTS,
    build,
    decoded_model,
    read_config,
    read_tensors,
    write_config,
    write_tensors,
)
from torch import nn

from nvfp4_dual_gemm import NVFP4Linear, quantize_model

ROUTERS = ["*.gate", "*.shared_expert_gate"]
NEMOTRON = {
    "layers_block_type": ["attention", "moe"],
    "n_routed_experts": 4,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 80,
    "moe_shared_expert_intermediate_size": 96,
}
LATENT_ATTENTION = {
    "num_key_value_heads": 2,
    "q_lora_rank": 64,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "n_routed_experts": 4,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 64,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
GEMMA_4 = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 4,
    "moe_intermediate_size": 64,
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 0,
}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 96}
QWEN_3_5 = SHARED_EXPERT | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 256}


def ours(folder, kind, **settings):
    model = build(kind, **settings)
    if kind == "gemma4_text":  # It does not scale attention, so fp16 alone would move it by 0.01.
        for layer in model.model.layers:
            layer.self_attn.q_norm.weight.data /= 8
    quantize_model(model).save_pretrained(folder)
    return folder


def compressed(folder, kind, groups=(("NVFP4A16", ["Linear"]),), **settings):
    export_compressed(build(kind, **settings), folder, groups, ("lm_head", r"re:.*\.gate$"))
    return folder


def modelopt(folder, kind, *, fp8="$^", head=False, input_factors=False, **settings):
    """ModelOpt's layout, with factors that differ widely, even among layers that vLLM merges.

    The layers that match `fp8` are FP8, which makes the checkpoint a mixed one.
    """
    build(kind, **settings).save_pretrained(folder)
    tensors, layers = read_tensors(folder), {}
    nvfp4 = "NVFP4" if input_factors else "W4A16_NVFP4"
    pattern = r"(.*_proj|.*\.w[123]" + r"|lm_head" * head + r")\.weight"
    stems = sorted(match[1] for key in tensors if (match := re.fullmatch(pattern, key)))
    for index, stem in enumerate(stems):
        weight = tensors.pop(f"{stem}.weight") * (0.5, 1, 1.5)[index % 3]
        is_fp8 = re.search(fp8, stem)
        layer = _fp8(weight) if is_fp8 else _nvfp4(weight)
        if input_factors and not is_fp8:
            layer["input_scale"] = torch.tensor(0.01)
        tensors |= {f"{stem}.{name}": tensor for name, tensor in layer.items()}
        layers[stem] = {"quant_algo": "FP8"} if is_fp8 else {"quant_algo": nvfp4, "group_size": 16}

    scheme = {"quant_method": "modelopt", "ignore": ROUTERS + ["lm_head"] * (not head)}
    if any(layer["quant_algo"] == "FP8" for layer in layers.values()):
        scheme |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    else:
        scheme |= layers[stems[0]]
    write_tensors(folder, tensors)
    write_config(folder, read_config(folder) | {"quantization_config": scheme})
    return folder


def move_layer_list_to_its_own_file(folder):
    """Makes a mixed checkpoint look as ModelOpt's older ones do."""
    config = read_config(folder)
    scheme = config["quantization_config"]
    file = {
        "quant_algo": scheme["quant_algo"],
        "exclude_modules": scheme["ignore"],
        "quantized_layers": scheme.pop("quantized_layers"),
    }
    text = json.dumps({"producer": {"name": "modelopt"}, "quantization": file})
    (folder / "hf_quant_config.json").write_text(text)
    write_config(folder, config)


def add_cache_scales(folder, scale):
    tensors, config = read_tensors(folder), read_config(folder)
    for layer in range(config["num_hidden_layers"]):
        for kind in "kv":
            tensors[f"model.layers.{layer}.self_attn.{kind}_proj.{kind}_scale"] = torch.tensor(
                scale
            )
    cache = {"dynamic": False, "num_bits": 8, "type": "float"}
    config["quantization_config"]["kv_cache_scheme"] = cache
    write_tensors(folder, tensors)
    write_config(folder, config)


@torch.no_grad()
def adapt(folder, adapter, layers=""):
    """Writes a LoRA adapter as PEFT does. Returns the decoded model with the adapter merged."""
    model, tensors = decoded_model(folder), {}
    for name, linear in model.named_modules():
        if name.endswith("_proj") and layers in name:
            a, b = torch.randn(8, linear.in_features) / 8, torch.randn(linear.out_features, 8) / 8
            linear.weight += b @ a
            stem = f"base_model.model.{name}"
            tensors |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
    adapter.mkdir()
    save_file(tensors, adapter / "adapter_model.safetensors")
    targets = sorted({key.split(".")[-3] for key in tensors})
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": targets}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    return model


def _nvfp4(weight):
    linear = nn.Linear(*weight.T.shape, bias=False)
    linear.weight = nn.Parameter(weight)
    state = NVFP4Linear.from_linear(linear).state_dict()
    return {name: state[name] for name in ("weight", "weight_scale", "weight_scale_2")}


def _fp8(weight):
    scale = torch.tensor(2.0**-9)
    return {
        "weight": (weight / scale).to(torch.float8_e4m3fn),
        "weight_scale": scale,
        "input_scale": torch.tensor(2.0**-5),
    }
