"""What cannot be computed is refused by name, and no weight is left random."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from small_models import build, logits, read_config, read_tensors, write_config, write_tensors
from transformers import AutoModelForCausalLM

from nvfp4_dual_gemm import load_model, quantize_model

Q = "model.layers.1.self_attn.q_proj"
EXPERTS = "model.layers.1.mlp.experts"
ONES = torch.ones(128)
FP8 = torch.ones(128, 128).to(torch.float8_e4m3fn)


@pytest.fixture
def saved(folder):
    quantize_model(build("qwen3_moe")).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("removed", "added", "message"),
    [
        ("model.norm.", {}, "lacks model.norm.weight"),
        ("lm_head.", {}, "lacks lm_head.weight"),
        (f"{Q}.", {}, f"lacks {Q}.weight"),
        (f"{Q}.weight_scale_2", {}, f"lacks {Q}.weight_scale_2"),
        (f"{EXPERTS}.", {}, f"lacks {EXPERTS}.down_proj and 1 more"),
        (f"{EXPERTS}.1.", {}, f"lacks the expert {EXPERTS}.1"),
        (f"{EXPERTS}.3.", {}, r"experts.* must be \(4, 128, 64\) in this model"),
        (f"{EXPERTS}.2.up_proj.", {}, f"lacks {EXPERTS}.2.up_proj"),
        ((), {f"{Q}.pre_quant_scale": torch.ones(128)}, f"{Q}.pre_quant_scale is no part"),
        ((), {f"{Q}.input_quantizer._pre_quant_scale": ONES}, "_pre_quant_scale is no part"),
        ((), {f"{Q}.R4_input.weight": torch.eye(128)}, f"{Q}.R4_input.weight is no part"),
        ((), {f"{EXPERTS}.1.down_proj.R4.weight": ONES}, "down_proj.R4.weight is no part"),
        ((), {f"{EXPERTS}.gain": ONES}, f"{EXPERTS}.gain"),
        ((), {"lm_head.R1.weight": torch.eye(128)}, "lm_head.R1.weight is no part of this model"),
        ((), {"lm_head.pre_quant_scale": ONES}, "lm_head.pre_quant_scale is no part"),
        ((), {"model.layers.1.mlp.suv_gate": ONES}, "mlp.suv_gate is no part"),
        ((), {"model.rotation.weight": torch.eye(128)}, "model.rotation.weight is no part"),
        ((), {"model.norm.bias": ONES}, "model.norm.bias is no part"),
        ((), {f"{Q}.bias": torch.ones(128)}, f"{Q}.bias is a bias, but the model has none"),
        ((), {f"{Q}.weight_scale": torch.ones(128, 4).byte()}, f"{Q}.weight_scale must be"),
        ((), {f"{Q}.weight_scale": (-FP8[:, :8].float()).to(FP8.dtype)}, "no negative scale"),
        ((), {f"{Q}.weight": torch.ones(128, 128)}, f"{Q} must be NVFP4, FP8 or unquantised"),
        (f"{Q}.", {f"{Q}.qweight": torch.ones(16, 128).int()}, r"holds qweight \(torch.int32\)"),
        (f"{Q}.", {f"{Q}.weight": FP8}, f"{Q} must be NVFP4, FP8 or unquantised"),
        (f"{Q}.", {f"{Q}.weight": FP8, f"{Q}.weight_scale": torch.ones(3, 1)}, "each block of"),
        (
            (),
            {"model.layers.1.mlp.gate.weight": torch.ones(4, 64).byte()},
            "mlp.gate is quantised, .* Qwen3MoeTopKRouter",
        ),
    ],
)
@pytest.mark.parametrize("load", [load_model, AutoModelForCausalLM.from_pretrained])
def test_tensors(load, saved, removed, added, message):
    kept = {key: t for key, t in read_tensors(saved).items() if not key.startswith(removed)}
    write_tensors(saved, kept | added)
    with pytest.raises(ValueError, match=message):
        load(saved)


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (None, "is not quantised"),
        ({"quant_method": "awq", "bits": 4}, "quant_method .* 'awq'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_NVFP4_FP8"}, "W4A8_NVFP4_FP8"),
        ({"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}, "mxfp4"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {Q: {"quant_algo": "MXFP4"}}},
            f"{Q} .* 'MXFP4'",
        ),
    ],
)
def test_schemes(saved, scheme, message):
    write_config(saved, read_config(saved) | {"quantization_config": scheme})
    with pytest.raises(ValueError, match=message):
        load_model(saved)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": torch.float32}, "dtype must be .* torch.float32"),
        ({"tp_plan": "auto"}, "tp_plan must be None"),
        ({"device_map": {"model": "disk", "lm_head": "cpu"}}, r"puts model.layers.0.* on 'disk'"),
        ({"vocab_size": 300}, "embed_tokens.weight|lm_head"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"num_attention_heads": 4}, r"_proj must be \(128, 256\) in this model"),
        ({"vocab_size": 300, "ignore_mismatched_sizes": True}, "embed_tokens.weight|lm_head"),
    ],
)
def test_options(saved, options, message):
    with pytest.raises(ValueError, match=message):
        load_model(saved, **options)


def test_a_config_that_claims_nvfp4_over_plain_weights(saved):
    config = read_config(saved)
    build("qwen3_moe").save_pretrained(saved)
    write_config(saved, config)
    with pytest.raises(ValueError, match="holds no NVFP4 layer"):
        load_model(saved)


def test_an_index_that_lies(folder):
    quantize_model(build("llama")).save_pretrained(folder, max_shard_size="100KB")
    file = folder / "model.safetensors.index.json"
    index = json.loads(file.read_text())
    index["weight_map"][f"{Q}.input_scale"] = index["weight_map"][f"{Q}.weight"]
    file.write_text(json.dumps(index))
    with pytest.raises(ValueError, match=f"index lists {Q}.input_scale"):
        load_model(folder)


def test_a_file_in_another_layout_or_cut_short(saved):
    file = saved / "model.safetensors"
    save_file(read_tensors(saved), file, {"_quantization_metadata": "{}"})
    with pytest.raises(ValueError, match="ComfyUI"):
        load_model(saved)
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match="is truncated"):
        load_model(saved)


@pytest.mark.parametrize(
    ("make", "exclude", "message"),
    [
        (lambda: torch.nn.Linear(64, 64), (), "must be a transformers model"),
        (lambda: build("llama", torch.float32), (), "must be bf16 or fp16"),
        (lambda: quantize_model(build("llama")), (), "must be unquantised"),
        (lambda: build("llama").to("meta"), (), "q_proj must be loaded"),
        (lambda: build("llama"), "attention", "none is 'attention'"),
        (lambda: build("llama"), "model.layers", "must have a layer to quantise"),
    ],
)
def test_models_that_cannot_be_converted(make, exclude, message):
    with pytest.raises(ValueError, match=message):
        quantize_model(make(), exclude=exclude)


def test_a_refused_model_is_left_as_it_was():
    model = build("llama")
    linear = model.get_submodule(Q)
    linear.forward = lambda x: torch.nn.functional.linear(x, linear.weight) + 1
    before = logits(model)
    with pytest.raises(ValueError, match=f"{Q} must be a plain layer"):
        quantize_model(model)
    assert torch.equal(logits(model), before)


def test_without_transformers_only_a_call_fails(pytestconfig):
    script = "import sys; sys.modules['transformers'] = None\n"
    script += "from nvfp4_dual_gemm import *; load_model('folder')"
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.stderr.endswith("need `pip install 'nvfp4-dual-gemm[models]'`\n")
