"""Tiny models of the architectures in transformers' registries, with weights that NVFP4 holds."""

import copy
import re

import pytest
import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

REGISTRIES = {
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
# A type that is in several takes the last, whose model is the most complete.
ARCHITECTURES = {kind: auto for auto, kinds in REGISTRIES.items() for kind in sorted(kinds)}

LAYERS, MOST_PARAMETERS = 4, 40_000_000
GRID, STEP = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), 2.0**-5

# Each size, and the settings that take it if a config has them.
_SIZES = {
    256: """vocab_size encoder_vocab_size decoder_vocab_size vocab_size_per_layer_input n_positions
        unpadded_vocab_size encoder_hash_byte_group_vocab""",
    192: """intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim ffn_hidden_size n_inner
        mlp_dim intermediate_size_mlp dense_intermediate_size d_inner dim_ff dff""",
    128: """hidden_size d_model n_embd embed_dim dim emb_dim embedding_size word_embed_proj_dim
        out_hidden_size projection_dim attention_hidden_size lru_width text_hidden_size
        mm_hidden_size vision_hidden_size projector_hidden_size output_dim mamba_d_ssm""",
    64: """head_dim d_kv global_head_dim moe_intermediate_size shared_expert_intermediate_size
        moe_shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        share_expert_dim q_lora_rank kv_lora_rank o_lora_rank v_head_dim index_head_dim
        hidden_size_per_layer_input kv_channels d_head moe_latent_size dim_head""",
    224: "image_size",
    32: "qk_rope_head_dim qk_nope_head_dim rotary_dim linear_key_head_dim linear_value_head_dim",
    16: "mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size",
    4: """num_experts num_local_experts n_routed_experts moe_num_experts num_experts_per_tok moe_k
        moe_topk top_k_experts num_experts_per_token moe_top_k zero_expert_num
        num_hidden_layers n_layer n_layers num_layers""",
    2: """num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads
        encoder_attention_heads decoder_attention_heads encoder_layers decoder_layers depth
        num_decoder_layers num_encoder_layers linear_num_key_heads linear_num_value_heads o_groups
        index_n_heads num_global_key_value_heads num_kv_heads""",
    1: "n_group num_expert_group topk_group first_k_dense_replace n_groups mamba_n_groups",
    0: "num_kv_shared_layers",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
_NEEDED = re.compile("^head_dim|^num_key_value_heads|expert|moe_intermediate")  # Though unset.
# Where those do not fit together.
_ONE_HEAD = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 128}
_FIXED_ROPES = "ernie4_5_vl_moe glm4v_moe paddleocr_vl qwen2_5_omni qwen2_5_vl qwen2_vl"
_ZAMBA = {"n_mamba_heads": 2, "attention_hidden_size": 256, "attention_head_dim": 128}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 64}
SETTINGS = {
    **{f"{kind}_text": _ONE_HEAD for kind in _FIXED_ROPES.split()},
    "longcat_flash": {"head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
    "cosmos3_edge_text": _ONE_HEAD,
    "dots1": {"n_shared_experts": 1},
    "gemma4_text": {"enable_moe_block": True},
    "glm5_next_text": {"qk_rope_head_dim": 0, "linear_num_heads": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "hy_v4_vl_text": {"qk_rope_head_dim": 64},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "qwen4_exp_text": _INDEXER | {"indexer_budget": 16, "indexer_compress_ratio": 4},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "step3p5": {"sliding_window": 64},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA | {"num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 1},
    "zamba2": _ZAMBA | {"layers_block_type": ["mamba", "hybrid"] * 2},
}


def tiny_config(kind, **settings):
    return _shrunk(transformers.AutoConfig.for_model(kind), settings)


def _shrunk(default, settings):
    """Only what changes is passed, so that the config works out the rest anew."""
    kind, layers = type(default), getattr(default, "num_hidden_layers", None)
    changed = {}
    for name, value in vars(default).items():
        is_size = type(value) is int or (value is None and _NEEDED.search(name))
        if isinstance(value, transformers.PreTrainedConfig):
            changed[name] = _shrunk(value, {}).to_dict()
        elif name in SIZES and is_size:
            changed[name] = SIZES[name]
        elif re.fullmatch("(pad|bos|eos|decoder_start)_token_id", name) and value:
            changed[name] = 1
        elif isinstance(value, list | tuple) and len(value) == layers and getattr(kind, name, None):
            changed[name] = value[:LAYERS]
    if "qk_rope_head_dim" in changed:
        changed.pop("head_dim", None)
    changed |= SETTINGS.get(default.model_type, {}) | settings
    return kind(**copy.deepcopy(changed))


def tiny_model(kind, dtype=torch.float32, **settings):
    """Its linear layers and experts have the same values when rounded to NVFP4."""
    if kind not in ARCHITECTURES:
        pytest.skip(f"transformers {transformers.__version__} has no {kind}")
    auto, config = getattr(transformers, ARCHITECTURES[kind]), tiny_config(kind, **settings)
    with torch.device("meta"):
        size = auto.from_config(copy.deepcopy(config)).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"{kind} still has {size} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=dtype).eval()
    embeddings = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
    for module in model.modules():
        if isinstance(module, nn.Linear) or hasattr(module, "_apply_gate"):
            for weight in module.parameters(recurse=False):
                if weight.dim() == 1:
                    weight.data.normal_(std=0.1)
                elif weight.shape[-1] % 16 == 0 and id(weight) not in embeddings:
                    weight.data = exact_weights(weight.shape).to(weight.dtype)
    return model


def exact_weights(shape):
    """Each group of 16 has the largest code, so all have one scale."""
    codes = torch.randint(8, shape)
    codes[..., ::16] = 7
    return GRID[codes] * (2 * torch.randint(2, shape) - 1) * STEP


def pack(weight):
    """ModelOpt's tensors by their suffixes, or None if these are not `exact_weights`."""
    if weight.dim() not in (2, 3) or weight.shape[-1] % 16 or not weight.is_floating_point():
        return None
    sizes = weight.float().abs() / STEP
    if not (torch.isin(sizes, GRID).all() and (sizes[..., ::16] == 6).all()):
        return None
    codes = (torch.bucketize(sizes.contiguous(), GRID) + 8 * weight.signbit()).byte()
    return {
        "weight": codes[..., ::2] | codes[..., 1::2] << 4,
        "weight_scale": torch.full_like(sizes[..., ::16], 2.0).to(torch.float8_e4m3fn),
        "weight_scale_2": torch.full(weight.shape[:-2], STEP / 2),
    }
