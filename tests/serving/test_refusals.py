"""What we cannot serve stops the start, with its cause."""

import checkpoints
import pytest
import vllm
from engines import served
from small_models import build, read_config, read_tensors, write_config, write_tensors

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}


def assert_refused(folder, cause, **options):
    with pytest.raises(ValueError, match=cause):
        served(folder, **options)


def test_another_release(folder, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.37.0")
    assert_refused(checkpoints.ours(folder, "llama"), r"vLLM 0\.36, but this is vLLM 0\.37\.0")


def test_checkpoints_with_no_nvfp4(folder):
    build("llama").save_pretrained(folder)
    assert_refused(folder, "this one is not quantised")
    write_config(folder, read_config(folder) | {"quantization_config": FP8})
    assert_refused(folder, "this one has quant_method 'fp8'")
    checkpoints.compressed(folder, "llama", {"FP8_DYNAMIC": ["Linear"]})
    assert_refused(folder, "needs NVFP4 layers, but .* has none")


def test_batch_invariance(folder, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert_refused(checkpoints.ours(folder, "llama"), "does not work with VLLM_BATCH_INVARIANT")


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("--cpu-offload-gb", {"cpu_offload_gb": 1}),
        ("--quantization-config", {"quantization_config": {"linear": "fp8_per_tensor"}}),
        ("--load-format sharded_state", {"load_format": "sharded_state"}),
        ("quantize_input must be", {"additional_config": {"nvfp4_quantize_input": "int8"}}),
        ("float32 is not supported", {"dtype": "float32"}),
        ("--lora-target-modules", {"enable_lora": True}),
    ],
)
def test_settings(folder, cause, options):
    assert_refused(checkpoints.modelopt(folder, "qwen3_moe"), cause, **options)


@pytest.mark.slow
def test_experts_with_another_gate(folder):
    checkpoints.modelopt(folder, "gpt_oss", num_local_experts=4)
    assert_refused(folder, r"experts .*0.mlp.experts, as their activation is swigluoai")


def test_a_rotated_input(folder):
    config = read_config(checkpoints.compressed(folder, "llama"))
    steps = [{"targets": ["re:.*down_proj"], "location": "input"}]
    rotation = {"type": "hadamard", "head_dim": 64, "apply": steps}
    config["quantization_config"]["transform_config"] = {"config_groups": {"R4": rotation}}
    write_config(folder, config)
    assert_refused(folder, "0.mlp.down_proj, whose input or output is rotated")


def test_another_group_size(folder):
    config = read_config(checkpoints.ours(folder, "llama"))
    config["quantization_config"]["group_size"] = 32
    write_config(folder, config)
    assert_refused(folder, "needs a group_size of 16, but .* has 32")


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("self_attn.k_proj.weight", r"lacks a weight of model.layers.1.self_attn.qkv_proj"),
        ("self_attn.k_proj.weight_scale_2", r"model.layers.1.self_attn.qkv_proj.weight_scale_2"),
        ("mlp.experts.2.up_proj.weight", r"lacks a weight of model.layers.1.mlp.experts"),
        ("mlp.experts.3.down_proj.weight_scale", r"1.mlp.experts.down_proj.weight_scale"),
    ],
)
def test_a_missing_tensor(folder, key, cause):
    tensors = read_tensors(checkpoints.modelopt(folder, "qwen3_moe"))
    del tensors[f"model.layers.1.{key}"]
    write_tensors(folder, tensors)
    assert_refused(folder, cause)
