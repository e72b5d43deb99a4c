"""What compressed-tensors and ModelOpt export gives the logits of the weights that they decode.

ModelOpt is heavy and is not among the dev extra: `pip install nvidia-modelopt`, then `-m slow`.
"""

import copy

import pytest
import torch
import transformers
from producers import decode_compressed, decode_modelopt, export_compressed, export_modelopt
from small_models import (
    TOKENS,
    assert_computes,
    build,
    count,
    decoded_model,
    distance,
    logits,
    read_config,
    read_tensors,
    write_config,
)
from torch import nn

from nvfp4_dual_gemm import NVFP4Experts, NVFP4Linear, NVFP4SwiGLU, load_model, quantize_model

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The lighthouse keeper climbed the stairs each evening, and wrote down the wind and the tide."
)
ATTENTION, MLP = r"re:.*self_attn\..*_proj$", r"re:.*mlp\..*_proj$"


def assert_packed(model, folder):
    layers = model.config.num_hidden_layers
    assert count(model, NVFP4SwiGLU) + count(model, NVFP4Experts) == layers
    assert count(model, nn.Linear) == 1
    storages = {t.untyped_storage() for t in (*model.parameters(), *model.buffers())}
    stored = sum(tensor.nbytes for tensor in read_tensors(folder).values())
    assert sum(storage.nbytes() for storage in storages) <= 1.1 * stored


def assert_survives_saving(model, folder, **options):
    model.save_pretrained(folder.with_name("again"))
    again = load_model(folder.with_name("again"), device_map=model.device, **options)
    assert torch.equal(logits(again), logits(model))


@pytest.mark.parametrize("preset", ["NVFP4", "NVFP4A16"])
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe", "gemma", "phi3", "llama"])
def test_compressed_tensors(kind, preset, folder, device):
    export_compressed(build(kind), folder, {preset: ["Linear"]}, shard="100KB")
    assert (folder / "model.safetensors.index.json").exists()
    model = load_model(folder, device_map=device, quantize_input=False)
    assert type(model) is type(build(kind))
    assert_packed(model, folder)
    assert_computes(model, decoded_model(folder, decode_compressed))
    assert_survives_saving(model, folder, quantize_input=False)


def test_the_comparison_tells_quantised_weights_from_the_originals(folder):
    export_compressed(build("qwen3"), folder, {"NVFP4A16": [r"re:.*\.1\.mlp\.up_proj"]})
    assert_computes(load_model(folder), decoded_model(folder, decode_compressed))
    with pytest.raises(AssertionError):
        assert_computes(build("qwen3"), decoded_model(folder, decode_compressed))


def test_quantised_inputs_match_the_producers_simulation(folder):
    from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    export_compressed(build("qwen3"), folder, {"NVFP4": ["Linear"]})
    name = "model.layers.0.self_attn.q_proj"
    factor = read_tensors(folder)[f"{name}.input_global_scale"]
    arguments = preset_name_to_scheme("NVFP4", []).input_activations
    x = torch.randn(8, 128).half()
    scales = calculate_qparams(*x.float().view(8, 8, 16).aminmax(dim=-1), arguments, factor)
    rounded = fake_quantize(x.float(), *scales, arguments, global_scale=factor)
    expected = decoded_model(folder, decode_compressed).get_submodule(name)(rounded)
    ours = load_model(folder, quantize_input=True).get_submodule(name)(x)
    by_default = load_model(folder).get_submodule(name)(x)
    assert distance(ours, expected) < 0.01 < 0.05 < distance(by_default, expected)


@pytest.mark.parametrize(
    ("kind", "groups", "expanded"),
    [
        ("qwen3", {"FP8_DYNAMIC": [ATTENTION], "NVFP4": [MLP]}, 8),
        ("llama", {"FP8_BLOCK": ["re:.*down_proj"], "NVFP4": ["re:.*(gate|up)_proj"]}, 2),
        ("qwen3_moe", {"FP8_DYNAMIC": [MLP], "NVFP4A16": [ATTENTION]}, 24),
        ("qwen3_moe", {"FP8_DYNAMIC": ["re:.*down_proj"], "NVFP4": ["re:.*(gate|up)_proj"]}, 8),
    ],
)
def test_fp8_layers_are_expanded_with_one_line(kind, groups, expanded, folder, caplog):
    export_compressed(build(kind), folder, groups)
    model = load_model(folder)
    (line,) = [r.message for r in caplog.records if "expanded" in r.message]
    is_looped = expanded == 8 and kind == "qwen3_moe"
    assert ("one at a time" in caplog.text) == is_looped
    assert f"{expanded} layers" in line and "16 bits from FP8" in line
    assert count(model, NVFP4SwiGLU) == 2 * (kind != "qwen3_moe")
    assert_computes(model, decoded_model(folder, decode_compressed))
    assert_survives_saving(model, folder)


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
def test_excluded_layers_stay_as_they_are(kind, folder):
    ignore = "lm_head", r"re:.*layers\.0\.mlp\..*", "re:.*k_proj"
    export_compressed(build(kind), folder, {"NVFP4": ["Linear"]}, ignore)
    model = load_model(folder)
    assert count(model, NVFP4SwiGLU | NVFP4Experts) == 1
    assert type(model.model.layers[1].self_attn.k_proj) is nn.Linear
    assert_computes(model, decoded_model(folder, decode_compressed))
    assert_survives_saving(model, folder)


def test_layers_of_sizes_that_the_kernels_lack_stay_packed(folder, device):
    original = build("llama", intermediate_size=80, vocab_size=259, mlp_bias=True)
    export_compressed(original, folder, {"NVFP4A16": ["Linear"]}, ignore=())
    model = load_model(folder, device_map=device)
    assert (count(model, NVFP4Linear), count(model, nn.Linear)) == (15, 0)
    assert_computes(model, decoded_model(folder, decode_compressed))
    assert_survives_saving(model, folder)


def test_a_quantised_head_is_untied_from_the_embedding(folder):
    export_compressed(build("llama"), folder, {"NVFP4A16": ["Linear"]}, ignore=())
    decoded = decoded_model(folder, decode_compressed)
    write_config(folder, read_config(folder) | {"tie_word_embeddings": True})
    model = load_model(folder)
    assert_computes(model, decoded)
    assert_survives_saving(model, folder)


def test_a_quantised_embedding_is_expanded(folder, caplog):
    export_compressed(build("llama"), folder, {"NVFP4A16": ["Linear", "Embedding"]})
    assert_computes(load_model(folder), decoded_model(folder, decode_compressed))
    assert "model.embed_tokens, are expanded to 16 bits from NVFP4" in caplog.text


def test_a_layer_whose_weight_the_model_reads_is_expanded(folder, caplog):
    """Mamba multiplies by dt_proj.weight itself."""
    export_compressed(build("mamba", time_step_rank=64), folder, {"NVFP4A16": ["Linear"]})
    assert_computes(load_model(folder), decoded_model(folder, decode_compressed))
    assert "since the model needs their weights" in caplog.text
    assert logits(quantize_model(build("mamba", time_step_rank=64))).isfinite().all()


def test_experts_without_a_gate_run_on_the_kernels(folder, device):
    sizes = {"n_routed_experts": 4, "moe_intermediate_size": 64, "num_experts_per_tok": 4}
    sizes |= {"moe_shared_expert_intermediate_size": 64}
    original = build("nemotron_h", layers_block_type=["attention", "moe"], **sizes)
    converted = quantize_model(copy.deepcopy(original).to(device))
    converted.save_pretrained(folder.with_name("converted"))
    assert_computes(converted, decoded_model(folder.with_name("converted")))

    export_compressed(original, folder, {"NVFP4": ["Linear"]})
    model = load_model(folder, device_map=device, quantize_input=False)
    for each in (converted, model):
        experts = each.model.layers[1].mixer.experts
        assert isinstance(experts, NVFP4Experts) and experts.activation == "relu2"
    assert_computes(model, decoded_model(folder, decode_compressed))
    assert_survives_saving(model, folder)


def smollm2():
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16)
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    except OSError as error:
        pytest.skip(f"cannot download {SMOLLM2}: {error}")
    return model, tokenizer(TEXT, return_tensors="pt").input_ids


def test_smollm2_from_compressed_tensors(folder, device):
    original, tokens = smollm2()
    export_compressed(original, folder, {"NVFP4": ["Linear"]}, shard="40MB")
    model = load_model(folder, device_map=device, dtype=torch.float16, quantize_input=False)
    assert_packed(model, folder)
    assert_computes(model, decoded_model(folder, decode_compressed), tokens)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["NVFP4_DEFAULT_CFG", "W4A16_NVFP4_CFG", "mixed"])
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe", "gemma", "phi3", "mixtral"])
def test_modelopt(kind, recipe, folder, device):
    export_modelopt(build(kind), folder, recipe, TOKENS)
    model = load_model(folder, device_map=device, quantize_input=False)
    if recipe != "mixed":
        assert_packed(model, folder)
    assert_computes(model, decoded_model(folder, decode_modelopt))
    assert_survives_saving(model, folder, quantize_input=False)

    if recipe == "W4A16_NVFP4_CFG":
        theirs, ours = read_tensors(folder), read_tensors(folder.with_name("again"))
        assert ours.keys() == theirs.keys()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["NVFP4_DEFAULT_CFG", "W4A16_NVFP4_CFG"])
def test_smollm2_from_modelopt(recipe, folder, device):
    original, tokens = smollm2()
    export_modelopt(original, folder, recipe, tokens)
    model = load_model(folder, device_map=device, dtype=torch.float16, quantize_input=False)
    assert_packed(model, folder)
    assert_computes(model, decoded_model(folder, decode_modelopt), tokens)
