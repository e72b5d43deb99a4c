"""A saved model has all that it was loaded with, loads again, and is right in other engines."""

import io
import json
import re
from itertools import product

import pytest
import torch
from architectures import tiny_model
from producers import export_compressed, fp8_blocks
from small_models import (
    EXPERTS,
    TOKENS,
    assert_computes,
    assert_same_tensors,
    build,
    count,
    decoded_model,
    distance,
    edit_config,
    edit_tensors,
    logits,
    packed_like,
    read_config,
    read_tensors,
)
from torch import nn

from nvfp4_dual_gemm import NVFP4Experts, NVFP4Linear, NVFP4SwiGLU, load_model, quantize_model

CACHE = {"dynamic": False, "num_bits": 8, "type": "float"}
ATTENTION = "model.layers.0.self_attn"

# What vLLM joins into one layer, which has one weight factor.
FUSED = [
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("query", "key", "value"),
]


@pytest.fixture
def again(tmp_path):
    return tmp_path / "again"


def with_random_weights(kind):
    model = tiny_model(kind, torch.float16)
    for module in model.modules():
        if isinstance(module, nn.Linear) or hasattr(module, "_apply_gate"):
            for weight in module.parameters():
                weight.data.normal_(std=0.05)
    return model


@pytest.mark.parametrize(
    ("kind", "groups"),
    [("llama", 8), ("mixtral", 20), ("deepseek_v3", 20), ("qwen3_5_text", 8), ("bert", 4)],
)
def test_layers_that_engines_fuse_share_a_factor(kind, groups, folder):
    quantize_model(with_random_weights(kind)).save_pretrained(folder)
    tensors, found = read_tensors(folder), 0
    for first, *others in FUSED:
        for key in (key for key in tensors if key.endswith(f".{first}.weight_scale_2")):
            found += 1
            assert all(tensors[key.replace(first, other)] == tensors[key] for other in others), key
    assert found == groups


def test_layers_too_unlike_to_share_a_factor_stay_16_bit(folder, caplog):
    model = build("llama")
    model.get_submodule(ATTENTION).k_proj.weight.data /= 5000
    model.model.layers[1].self_attn.k_proj.weight.data.zero_()
    quantize_model(model)
    kinds = [type(layer.self_attn.q_proj) is nn.Linear for layer in model.model.layers]
    assert kinds == [True, False] and "must share a factor" in caplog.text
    model.save_pretrained(folder)
    assert_computes(model, decoded_model(folder))


@pytest.fixture
def calibrated(folder):
    """As NVIDIA publishes them: input factors, an FP8 cache, an FP8 layer and a draft head."""
    quantize_model(build("qwen3_moe"), exclude=f"{ATTENTION}.o_proj").save_pretrained(folder)
    tensors, generator = read_tensors(folder), torch.Generator().manual_seed(0)
    stems = [key.removesuffix(".weight_scale_2") for key in tensors if key.endswith("_2")]
    layers = {re.sub(r"\.\d\.\w+_proj", "", stem): {"quant_algo": "NVFP4"} for stem in stems}
    keys = [f"{stem}.input_scale" for stem in (*stems, f"{ATTENTION}.o_proj")]
    keys += [f"model.layers.{i}.self_attn.{c}_proj.{c}_scale" for i in (0, 1) for c in "kv"]
    tensors |= {key: torch.rand((), generator=generator) / 100 for key in keys}
    tensors["model.layers.1.mlp.experts.2.up_proj.input_scale"].zero_()  # It saw no token.
    weight, scale, _ = fp8_blocks((128, 128), (128, 128))
    tensors |= {
        f"{ATTENTION}.o_proj.weight": weight,
        f"{ATTENTION}.o_proj.weight_scale": scale[0, 0],
    }
    tensors |= packed_like(tensors["lm_head.weight"], "mtp.fc")
    edit_tensors(folder, lambda _: tensors)
    layers[f"{ATTENTION}.o_proj"] = {"quant_algo": "FP8"}
    scheme = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    scheme |= {"quantized_layers": layers, "kv_cache_scheme": CACHE, "ignore": ["lm_head"]}
    edit_config(folder, quantization_config=scheme)
    return folder


def test_a_checkpoint_is_saved_as_it_was_loaded(calibrated, again, device):
    model = load_model(calibrated, device_map=device)
    for _ in range(2):
        model.save_pretrained(again, max_shard_size="100KB")
        assert_same_tensors(read_tensors(again), read_tensors(calibrated))
        schemes = [read_config(each)["quantization_config"] for each in (again, calibrated)]
        assert schemes[0] == schemes[1]


def test_a_pickled_copy_saves_the_same(calibrated, again):
    file = io.BytesIO()
    torch.save(load_model(calibrated), file)
    file.seek(0)
    torch.load(file, weights_only=False).save_pretrained(again)
    assert_same_tensors(read_tensors(again), read_tensors(calibrated))


def test_it_can_be_saved_over_its_own_files(calibrated):
    before, model = read_tensors(calibrated), load_model(calibrated)
    for _ in range(2):
        model.save_pretrained(calibrated)
    assert_same_tensors(read_tensors(calibrated), before)


def test_an_expanded_layer_that_has_changed_is_saved_in_16_bits(calibrated, again):
    model = load_model(calibrated)
    model.get_submodule(ATTENTION).o_proj.weight.data[3, 5] += 1
    model.save_pretrained(again)
    assert torch.equal(logits(load_model(again)), logits(model))
    lost = read_tensors(calibrated).keys() - read_tensors(again).keys()
    assert lost == {f"{ATTENTION}.o_proj.{leaf}" for leaf in ("weight_scale", "input_scale")}
    scheme = read_config(again)["quantization_config"]
    assert scheme["kv_cache_scheme"] == CACHE and f"{ATTENTION}.o_proj" in scheme["ignore"]
    assert scheme["quantized_layers"]["model.layers.1.mlp.experts"]["quant_algo"] == "NVFP4"


def test_modelopts_own_config_file_goes_into_the_saved_config(calibrated, again):
    older = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    (calibrated / "hf_quant_config.json").write_text(json.dumps({"quantization": older}))
    edit_config(calibrated, quantization_config=None)
    load_model(calibrated).save_pretrained(again)
    assert read_config(again)["quantization_config"] == {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "kv_cache_quant_algo": "FP8",
        "kv_cache_scheme": CACHE,
        "ignore": ["lm_head"],
    }


def test_the_factors_of_compressed_tensors_are_kept_in_modelopts_layout(folder, again):
    export_compressed(build("qwen3_moe"), folder, {"NVFP4": ["Linear"]})
    edit_tensors(folder, lambda tensors: tensors | {f"{ATTENTION}.k_scale": torch.tensor([0.5])})
    scheme = read_config(folder)["quantization_config"] | {"kv_cache_scheme": CACHE}
    edit_config(folder, quantization_config=scheme)
    load_model(folder).save_pretrained(again)
    before, after = read_tensors(folder), read_tensors(again)
    assert len(after) == len(before) and after[f"{ATTENTION}.k_scale"] == 0.5
    stem = "model.layers.1.mlp.experts.3.down_proj"
    assert after[f"{stem}.input_scale"] == 1 / before[f"{stem}.input_global_scale"]
    scheme = read_config(again)["quantization_config"]
    assert (scheme["quant_algo"], scheme["kv_cache_scheme"]) == ("NVFP4", CACHE)


def test_the_choice_of_activations_is_saved(folder, again, device):
    model = quantize_model(build("llama").to(device), quantize_input=True)
    model.save_pretrained(folder)
    loaded = load_model(folder, device_map=device)
    assert torch.equal(logits(loaded), logits(model))
    assert NVFP4SwiGLU.from_checkpoint(folder, "model.layers.0.mlp").quantize_input
    overridden = load_model(folder, device_map=device, quantize_input=False)
    assert distance(logits(overridden), logits(model)) > 0.05

    loaded.model.layers[0].mlp.quantize_input = False
    loaded.model.layers[1].self_attn.q_proj.quantize_input = None
    loaded.save_pretrained(again)
    assert torch.equal(logits(load_model(again, device_map=device)), logits(loaded))
    assert not torch.equal(logits(loaded), logits(model))


def test_fp8_activations_are_kept_on_every_kind_of_layer(folder, device):
    model = quantize_model(build("qwen3_moe", mlp_only_layers=[0]).to(device), quantize_input="fp8")
    model.save_pretrained(folder)
    assert read_config(folder)["quantization_config"]["quantize_input"] == "fp8"
    loaded, kinds = load_model(folder, device_map=device), (NVFP4Linear, NVFP4SwiGLU, NVFP4Experts)
    for each, kind in product((model, loaded), kinds):
        assert {m.quantize_input for m in each.modules() if isinstance(m, kind)} == {"fp8"}
    assert torch.equal(logits(loaded), logits(model))
    experts = NVFP4Experts.from_checkpoint(folder, "model.layers.1.mlp.experts")
    assert experts.quantize_input == "fp8"


@pytest.mark.parametrize(("others", "own"), [(True, False), (None, "fp8"), ("fp8", None)])
def test_experts_keep_a_choice_of_their_own(folder, others, own):
    model = quantize_model(build("qwen3_moe"), quantize_input=others)
    model.model.layers[1].mlp.experts.quantize_input = own
    model.save_pretrained(folder)
    loaded = load_model(folder)
    assert [layer.mlp.experts.requested_input for layer in loaded.model.layers] == [others, own]
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize(
    ("kind", "exclude"),
    [
        ("hy_v4", ()),
        ("minimax_m3_vl", ()),
        ("kimi_k25", ()),
        ("sarvam_moe", ()),
        ("sarvam_moe", ["*.k_proj", "*.1.mlp.experts"]),  # Part of what transformers would join.
    ],
    ids=str,
)
def test_no_conversion_reaches_a_packed_tensor(kind, exclude, original_format, folder):
    model = quantize_model(with_random_weights(kind), exclude=exclude)
    model.save_pretrained(folder, save_original_format=original_format)
    state = load_model(folder).state_dict()
    before = model.state_dict()
    assert_same_tensors({key: t.to(before[key].dtype) for key, t in state.items()}, before)


@pytest.mark.parametrize("converted_alone", [True, False])
def test_a_backbone_is_saved_alone(converted_alone, folder, again):
    whole = build("mixtral")
    backbone = quantize_model(whole.model) if converted_alone else quantize_model(whole).model
    backbone.save_pretrained(folder)
    assert torch.equal(load_model(folder)(TOKENS)[0], backbone(TOKENS)[0])
    if converted_alone:
        with pytest.raises(ValueError, match="only its model went through quantize_model"):
            whole.save_pretrained(again)
        assert whole.state_dict() and not list(again.glob("*.safetensors"))
        quantize_model(whole)
    whole.save_pretrained(again)
    assert torch.equal(logits(load_model(again)), logits(whole))


def test_a_part_with_no_quantised_layer_is_saved_as_a_plain_model(folder):
    model = quantize_model(tiny_model("llava", torch.float16), exclude="*.vision_tower")
    tower = model.model.vision_tower
    tower.save_pretrained(folder)
    assert "quantization_config" not in read_config(folder)
    assert_same_tensors(type(tower).from_pretrained(folder).state_dict(), tower.state_dict())


def test_a_model_with_offloaded_parts_is_saved_whole(folder, again, tmp_path):
    quantize_model(build("mixtral")).save_pretrained(folder, max_shard_size="100KB")
    places = {"model.layers": "cpu", "model.rotary_emb": "cpu"}
    places |= dict.fromkeys(("model.embed_tokens", "model.norm", "lm_head"), "disk")
    load_model(folder, device_map=places, offload_folder=tmp_path).save_pretrained(again)
    assert_same_tensors(read_tensors(again), read_tensors(folder))


def test_the_config_ignores_no_parent_of_a_quantised_layer(folder):
    """vLLM leaves a layer unquantised if its name contains one of these."""
    model = quantize_model(build("mamba"))
    model.save_pretrained(folder)
    names = [name for name, m in model.named_modules() if isinstance(m, NVFP4Linear)]
    ignored = read_config(folder)["quantization_config"]["ignore"]
    assert count(model, NVFP4Linear) and "lm_head" in ignored
    assert not [part for part in ignored for name in names if part in name]


def test_unquantised_experts_are_ignored_as_a_whole(folder):
    model = quantize_model(build("qwen3_moe", **EXPERTS), exclude="*.0.mlp.experts")
    model.save_pretrained(folder)
    assert "model.layers.0.mlp.experts" in read_config(folder)["quantization_config"]["ignore"]
    assert "model.layers.0.mlp.experts.3.up_proj.weight" in read_tensors(folder)
