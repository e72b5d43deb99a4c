"""With our flag, vLLM predicts what `load_model` does."""

import checkpoints
import pytest
import torch
from checkpoints import GEMMA_4, LATENT_ATTENTION, NEMOTRON, QWEN_3_5, SHARED_EXPERT
from engines import (
    TOLERANCE,
    assert_serves_as_loaded,
    distances,
    error,
    loaded,
    predict,
    served,
    started,
)
from producers import export_modelopt
from small_models import TOKENS, build, read_tensors
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.attention import Attention

SLOW = pytest.mark.slow  # vLLM starts a process to inspect each new architecture.
CPU = torch.profiler.ProfilerActivity.CPU


def test_merged_layers_keep_their_factors_under_the_compiler(folder, log):
    checkpoints.modelopt(folder, "llama", head=True, input_factors=True)
    with started(folder, enforce_eager=False) as llm:
        assert error(predict(llm), loaded(folder)) < TOLERANCE
        with pytest.raises(ValueError, match="cannot reload weights"):
            llm.collective_rpc("reload_weights")
    (line,) = log
    layers = "2 x o_proj, 2 x qkv_proj, 2 x down_proj, 2 x gate_up_proj with its silu, 1 x lm_head"
    assert set(line.split(" serves ")[1].split(" on ")[0].split(", ")) == set(layers.split(", "))


@pytest.mark.parametrize(
    ("write", "kind", "settings", "expected"),
    [
        (checkpoints.ours, "gemma", {}, "gate_up_proj with its gelu_tanh"),
        (checkpoints.ours, "qwen3_moe", {}, "2 x experts"),
        (checkpoints.compressed, "qwen3", {}, "gate_up_proj with its silu"),
        (checkpoints.compressed, "qwen3_moe", {"groups": {"NVFP4": ["Linear"]}}, "2 x experts"),
        (checkpoints.modelopt, "qwen2_moe", SHARED_EXPERT, "gate_up_proj with its silu"),
        (checkpoints.modelopt, "nemotron_h", NEMOTRON, "1 x experts"),
        (checkpoints.ours, "deepseek_v3", LATENT_ATTENTION, "2 x kv_b_proj"),
        pytest.param(checkpoints.ours, "gemma4_text", GEMMA_4, "2 x experts", marks=SLOW),
        (checkpoints.modelopt, "phi3", {}, "2 x gate_up_proj"),
        pytest.param(
            checkpoints.modelopt, "mixtral", {"input_factors": True}, "2 x experts", marks=SLOW
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else getattr(value, "__name__", ""),
)
def test_checkpoint(folder, log, write, kind, settings, expected):
    assert_serves_as_loaded(write(folder, kind, **settings))
    assert expected in log[0]


@SLOW
def test_linear_attention_loads(folder):
    """It runs only on C++ or FlashInfer. One factor there covers three parts of a merged layer."""
    theirs = loaded(checkpoints.ours(folder, "qwen3_5_moe_text", **QWEN_3_5))
    attention = theirs.model.layers[0].linear_attn
    x = torch.randn(5, 128, device=theirs.device, dtype=torch.bfloat16)
    with started(folder, dtype="bfloat16") as llm:
        (ours,) = llm.apply_model(lambda m: m.model.layers[0].linear_attn.in_proj_qkvz(x)[0])
    expected = torch.cat([attention.in_proj_qkv(x), attention.in_proj_z(x)], -1)
    assert distances(ours.float(), expected.float()).max() < TOLERANCE


@SLOW
@pytest.mark.parametrize(
    ("recipe", "tolerance"), [("NVFP4_DEFAULT_CFG", TOLERANCE), ("mixed", 0.3)]
)
def test_what_modelopt_itself_exports(folder, recipe, tolerance):
    export_modelopt(build("llama"), folder, recipe, TOKENS)
    assert error(served(folder, kv_cache_dtype="float16"), loaded(folder)) < tolerance


def test_the_switch_reaches_every_layer(folder, log):
    checkpoints.modelopt(folder, "qwen2_moe", **SHARED_EXPERT)
    predictions = served(folder, additional_config={"nvfp4_quantize_input": "fp8"})
    assert log[0].count("(quantize_input=fp8)") == log[0].count(" x ") == 5
    assert error(predictions, loaded(folder)) < 0.3  # FP8 has seven bits fewer.


@pytest.mark.parametrize(
    "options", [{}, {"enforce_eager": False}, {"model_impl": "transformers"}], ids=str
)
def test_a_gate_hands_nvfp4_to_the_down_projection(folder, monkeypatch, options):
    """As on a B200. Rounding magnifies any difference, so the same engine is the reference."""
    monkeypatch.setattr("nvfp4_dual_gemm._library.inputs.multiplies_in_fp4", lambda device: True)
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")
    checkpoints.modelopt(folder, "llama", input_factors=True, intermediate_size=128)
    with started(folder, **options) as llm, torch.profiler.profile(activities=[CPU]) as profile:
        handed = predict(llm)
    if not torch.cuda.is_available():  # The profiler sees no operator in a graph or a plain call.
        assert "nvfp4_dual_gemm::quantized_gated_gemm" in {event.name for event in profile.events()}
    monkeypatch.setattr("nvfp4_dual_gemm_vllm.linear.sole_reader", lambda *_: None)
    for ours, apart in zip(handed, served(folder, **options), strict=True):
        assert torch.equal(ours.logits, apart.logits)


def test_bf16(folder):
    predictions = served(checkpoints.modelopt(folder, "qwen3_moe"), dtype="bfloat16")
    assert error(predictions, loaded(folder)) < 8 * TOLERANCE  # It has three bits fewer.


@pytest.mark.parametrize("producer", ["modelopt", "older modelopt", "compressed-tensors"])
def test_fp8_layers_stay_with_vllm(folder, log, producer):
    if producer == "compressed-tensors":
        groups = {"FP8_DYNAMIC": [r"re:.*\.o_proj"], "NVFP4A16": [r"re:.*\.[qkvgud]\w*_proj"]}
        checkpoints.compressed(folder, "qwen3_moe", groups)
    else:
        checkpoints.modelopt(folder, "qwen3_moe", fp8="o_proj")
    model = loaded(folder)
    if producer == "older modelopt":
        checkpoints.move_layer_list_to_its_own_file(folder)
    # vLLM rounds an FP8 layer's input to FP8, and `load_model` does not.
    assert error(served(folder), model) < 0.1
    assert "qkv_proj" in log[0] and "experts" in log[0] and "o_proj" not in log[0]


def test_the_attention_cache_keeps_its_fp8_scales(folder):
    def caches(model):
        layers = (module for module in model.modules() if isinstance(module, Attention))
        return {(layer.kv_cache_dtype[:3], layer._k_scale.item()) for layer in layers}

    checkpoints.add_cache_scales(checkpoints.modelopt(folder, "qwen3"), 0.125)
    with started(folder, dtype="bfloat16") as llm:
        assert llm.apply_model(caches) == [{("fp8", 0.125)}]


def test_lora_adds_to_gate_and_up_before_the_gate(folder, tmp_path, log):
    checkpoints.modelopt(folder, "qwen3")
    plain, adapted = loaded(folder), checkpoints.adapt(folder, tmp_path / "adapter")
    with started(folder, enable_lora=True, max_lora_rank=8) as llm:
        predictions = predict(llm, lora_request=LoRARequest("a", 1, str(tmp_path / "adapter")))
        assert error(predictions, adapted) < TOLERANCE < 0.3 < error(predictions, plain)
        assert error(predict(llm), plain) < TOLERANCE
    assert "with its" not in log[0]


def test_lora_beside_experts(folder, tmp_path):
    checkpoints.modelopt(folder, "qwen3_moe")
    adapted = checkpoints.adapt(folder, tmp_path / "adapter", layers="self_attn")
    with started(folder, enable_lora=True, lora_target_modules=["qkv_proj", "o_proj"]) as llm:
        predictions = predict(llm, lora_request=LoRARequest("a", 1, str(tmp_path / "adapter")))
    assert error(predictions, adapted) < TOLERANCE


def test_weights_are_held_once(folder):
    def held(model):
        storages = (t.untyped_storage() for t in (*model.parameters(), *model.buffers()))
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    sizes = {"hidden_size": 512, "moe_intermediate_size": 512, "max_position_embeddings": 128}
    checkpoints.modelopt(folder, "qwen3_moe", num_attention_heads=8, **sizes)
    with started(folder) as llm:
        (size,) = llm.apply_model(held)
    assert size < 1.05 * sum(tensor.nbytes for tensor in read_tensors(folder).values())


def test_dummy_weights_load(folder):
    predictions = served(checkpoints.compressed(folder, "qwen3_moe"), load_format="dummy")
    assert all(logits.isfinite().all() for _, logits in predictions)
