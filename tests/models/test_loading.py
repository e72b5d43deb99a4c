"""Valid checkpoints in the less usual forms that producers publish."""

import re

import pytest
import torch
import transformers
from architectures import pack, tiny_config, tiny_model
from producers import fp8_blocks
from small_models import (
    assert_computes,
    assert_same_tensors,
    build,
    count,
    decode_by_definition,
    decoded_model,
    distance,
    edit_config,
    edit_tensors,
    logits,
    packed_like,
    read_config,
    read_tensors,
    without,
)
from torch import nn
from walk import logits as any_logits

from nvfp4_dual_gemm import NVFP4Experts, NVFP4Linear, load_model, quantize_model

DOWN = "model.layers.0.mlp.down_proj"


def converted(kind, folder, dtype=torch.float16, **options):
    model = quantize_model(tiny_model(kind, dtype), **options)
    model.save_pretrained(folder)
    return model


def assert_close(model, expected):
    assert distance(any_logits(model), any_logits(expected)) < 0.01


def pack_in_place(folder, stem):
    """Returns the weights that the checkpoint then has there."""
    packed = packed_like(read_tensors(folder)["model.embed_tokens.weight"], stem)
    edit_tensors(folder, lambda tensors: tensors | packed)
    return decode_by_definition({key[len(stem) + 1 :]: t for key, t in packed.items()})


def group(size, *targets):
    weights = {"num_bits": 8, "type": "float", "strategy": "group", "group_size": size}
    return {"targets": targets, "weights": weights}


def compressed(*groups):
    named = {f"group_{number}": each for number, each in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": named}


@pytest.mark.parametrize(
    ("block", "scheme"),
    [
        ((1, 96), compressed(group(96, "re:.*down_proj"))),
        ((1, 128), compressed(group(128, "Linear"))),
        ((1, 96), compressed(group(128, "Linear"), group(96, "re:.*down_proj"))),
        ((1, 128), compressed(group(128, DOWN), group(96, "re:.*down_proj"))),
        ((96, 100), {"quant_algo": "MIXED_PRECISION", "weight_block_size": [96, 100]}),
        ((64, 64), {"quant_algo": "MIXED_PRECISION"}),
    ],
    ids=lambda value: str(value)[:12],
)
def test_the_block_of_an_fp8_layer_is_the_configs(block, scheme, folder):
    quantize_model(build("llama"), exclude=DOWN).save_pretrained(folder)
    weight, scales, exact = fp8_blocks((128, 192), block)
    edit_tensors(folder, lambda t: t | {f"{DOWN}.weight": weight, f"{DOWN}.weight_scale": scales})
    edit_config(folder, quantization_config=scheme)
    assert torch.equal(load_model(folder).get_submodule(DOWN).weight, exact.half())


@pytest.mark.parametrize("groups", [[], [group(32, "Linear")]], ids=["unstated", "another"])
def test_the_block_is_not_guessed(groups, folder):
    quantize_model(build("llama"), exclude=DOWN).save_pretrained(folder)
    weight, scales, _ = fp8_blocks((128, 192), (1, 96))
    edit_tensors(folder, lambda t: t | {f"{DOWN}.weight": weight, f"{DOWN}.weight_scale": scales})
    edit_config(folder, quantization_config=compressed(*groups))
    with pytest.raises(ValueError, match=f"{DOWN}.weight_scale .* the config gives"):
        load_model(folder)


@pytest.mark.parametrize("dtype", [torch.float8_e8m0fnu, torch.float32])
def test_deepseek_v4s_fp8_layers(dtype, folder, device):
    converted("deepseek_v4", folder, torch.bfloat16, exclude=["*.self_attn", "*.shared_experts"])
    tensors = {key.removeprefix("model."): t for key, t in read_tensors(folder).items()}
    exact = {}
    for key in [k for k in tensors if re.search(r"attn\.w(q_a|o_a|o_b)\.|shared_experts", k)]:
        weight, scales, exact[key] = fp8_blocks(tensors[key].shape, (32, 32))
        tensors |= {key: weight, key.replace(".weight", ".scale"): scales.to(dtype)}
    assert len(exact) == 4 * 6
    edit_tensors(folder, lambda _: without(tensors, *(k[:-6] for k in exact)) | exact)
    expected = load_model(folder, device_map=device)

    edit_tensors(folder, lambda _: tensors)
    scheme = {"quant_method": "fp8", "quant_algo": "MIXED_PRECISION", "weight_block_size": [32, 32]}
    edit_config(folder, quantization_config=scheme)
    model = load_model(folder, device_map=device)
    assert count(model, NVFP4Experts) == 4
    assert_same_tensors(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("stored", ["model.embed_tokens", "lm_head"])
def test_a_quantised_weight_that_is_tied(stored, folder, device):
    quantize_model(build("qwen3")).save_pretrained(folder)
    weight = pack_in_place(folder, stored)
    if stored == "lm_head":
        edit_tensors(folder, lambda tensors: without(tensors, "model.embed_tokens."))
    model = load_model(folder, device_map=device)
    model.tie_weights()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.lm_head.weight.cpu(), weight.half())
    assert_computes(model, decoded_model(folder))
    for dtype in (torch.float16, torch.bfloat16):  # As it was stored, and then expanded.
        model.to(dtype).save_pretrained(folder.with_name("again"))
        again = load_model(folder.with_name("again"), device_map=device)
        assert torch.equal(again.lm_head.weight, model.lm_head.weight)
        assert again.lm_head.weight is again.model.embed_tokens.weight


def test_a_quantised_head_leaves_the_output_scale_of_a_tied_model(folder):
    original = tiny_model("switch_transformers", torch.float16)
    converted("switch_transformers", folder)
    head = packed_like(original.lm_head.weight.detach(), "lm_head")
    edit_tensors(folder, lambda tensors: tensors | head)
    weight = decode_by_definition({key[8:]: t for key, t in head.items()})
    original.lm_head.weight = nn.Parameter(weight.half())

    model = load_model(folder)
    model.tie_weights()  # As lm-eval does.
    assert isinstance(model.lm_head, NVFP4Linear)
    assert_close(model, original)
    model.save_pretrained(folder.with_name("again"))
    assert_close(load_model(folder.with_name("again")), original)


def test_a_quantised_head_whose_bias_is_tied(folder):
    original = tiny_model("bert", torch.float16)
    converted("bert", folder)
    head = original.cls.predictions.decoder
    packed = packed_like(head.weight.detach(), "cls.predictions.decoder")
    edit_tensors(folder, lambda tensors: tensors | packed)
    weight = decode_by_definition({key.rpartition(".")[2]: t for key, t in packed.items()})
    head.weight = nn.Parameter(weight.half())
    assert_close(load_model(folder), original)


def test_quantised_experts_that_two_stacks_of_layers_share(folder):
    vision = tiny_config("gemma4_vision").to_dict()
    original = tiny_model("diffusion_gemma", torch.float16, vision_config=vision)
    original.save_pretrained(folder)
    tensors = read_tensors(folder)
    for key in [
        key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))
    ]:
        stem, _, name = key.rpartition(".")
        for number, weight in enumerate(tensors.pop(key)):
            tensors |= {f"{stem}.{number}.{name}.{k}": t for k, t in pack(weight).items()}
    edit_tensors(folder, lambda _: tensors)
    edit_config(folder, quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    model = load_model(folder)
    assert_same_tensors(model.state_dict(), original.state_dict())
    model.save_pretrained(folder.with_name("again"))
    assert_same_tensors(read_tensors(folder.with_name("again")), tensors)


def test_a_routers_tensor_among_the_experts(folder):
    original = tiny_model("laguna", torch.float16)
    for name, tensor in original.state_dict().items():
        if name.endswith("e_score_correction_bias"):
            tensor.normal_()
    model = quantize_model(original)
    model.save_pretrained(folder)
    assert "model.layers.1.mlp.experts.e_score_correction_bias" in read_tensors(folder)
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    ours, theirs = (m.get_parameter_or_buffer(name) for m in (load_model(folder), model))
    assert theirs.any() and torch.equal(ours.half(), theirs)


def test_a_class_that_transformers_spells_otherwise(folder):
    model = converted("kimi_k25", folder, exclude="*.vision_tower")
    edit_config(folder, architectures=["KimiK25ForConditionalGeneration"])
    loaded = load_model(folder)
    assert type(loaded) is type(model)
    assert_close(loaded, model)


def test_a_weight_that_is_read_from_afar(folder):
    original = tiny_model("rwkv", torch.float16, rescale_every=1)
    model = quantize_model(tiny_model("rwkv", torch.float16, rescale_every=1))
    attention = model.rwkv.blocks[1].attention
    assert isinstance(attention.value, NVFP4Linear) and type(attention.output) is nn.Linear
    assert_close(model, original)


def test_a_router_that_runs_in_fp32(folder):
    model = converted("switch_transformers", folder)
    stem = "encoder.block.1.layer.1.mlp.router.classifier"
    edit_tensors(folder, lambda tensors: tensors | packed_like(tensors[f"{stem}.weight"], stem))
    loaded = load_model(folder)
    assert type(loaded.get_submodule(stem)) is nn.Linear
    assert any_logits(loaded).isfinite().all() and count(loaded, NVFP4Linear) == count(
        model, NVFP4Linear
    )


@pytest.mark.parametrize("kind", ["qwen3_vl_moe", "qwen3_moe"])
def test_experts_with_the_projection_before_the_number(kind, folder):
    model = converted(kind, folder)
    order = r"experts\.(\d+)\.(\w+)", r"experts.\2.\1"
    edit_tensors(folder, lambda tensors: {re.sub(*order, key): t for key, t in tensors.items()})
    assert torch.equal(logits(load_model(folder)), logits(model))


def test_unquantised_experts_stored_apart_for_a_model_that_stacks_them(folder):
    model = converted("qwen3_vl_moe", folder, exclude="*.layers.1.mlp.experts")
    name = "model.language_model.layers.1.mlp.experts"
    experts = model.get_submodule(name)
    stacks = *experts.gate_up_proj.chunk(2, dim=1), experts.down_proj
    apart = {
        f"{name}.{number}.{projection}.weight": weight.detach().clone()
        for projection, stack in zip(("gate_proj", "up_proj", "down_proj"), stacks, strict=True)
        for number, weight in enumerate(stack)
    }
    edit_tensors(folder, lambda tensors: without(tensors, name) | apart)
    assert torch.equal(logits(load_model(folder)), logits(model))


def test_what_calibration_left_behind_changes_nothing(folder):
    model = quantize_model(build("llama"), exclude="*.o_proj")
    model.save_pretrained(folder)
    attention = "model.layers.0.self_attn"
    left = "q_proj.input_quantizer._amax", "o_proj.input_scale", "k_proj.k_scale", "v_scale"
    edit_tensors(folder, lambda t: t | {f"{attention}.{key}": torch.ones(()) for key in left})
    loaded, report = load_model(folder, output_loading_info=True)
    assert torch.equal(logits(loaded), logits(model)) and not any(report.values())


def test_a_backbone_takes_its_layers_from_the_whole_models_checkpoint(folder):
    model = quantize_model(build("mixtral"))
    model.save_pretrained(folder)
    backbone, tokens = transformers.AutoModel.from_pretrained(folder), torch.arange(9)[None]
    assert torch.equal(backbone(tokens)[0], model.model(tokens)[0])
    backbone.save_pretrained(folder.with_name("again"))
    assert read_config(folder.with_name("again"))["architectures"] == ["MixtralModel"]
    assert torch.equal(load_model(folder.with_name("again"))(tokens)[0], backbone(tokens)[0])
