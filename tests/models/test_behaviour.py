"""A converted or loaded model does what any transformers model does."""

import contextlib
import copy
import gc
import io
import weakref

import pytest
import torch
import transformers
from small_models import (
    EXPERTS,
    KINDS,
    SIZES,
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
    write_tensors,
)
from torch import nn

from nvfp4_dual_gemm import NVFP4Experts, NVFP4Linear, NVFP4SwiGLU, load_model, quantize_model
from nvfp4_dual_gemm._library import inputs


def inputs_quantised(model):
    return {m.quantize_input for m in model.modules() if isinstance(m, NVFP4Linear | NVFP4SwiGLU)}


@pytest.mark.parametrize("kind", KINDS)
def test_a_converted_model_is_saved_and_loaded_with_the_same_logits(kind, folder, device):
    model = build(kind).to(device)
    original, parameters = logits(model), copy.deepcopy(model.state_dict())
    assert quantize_model(model) is model
    assert (count(model, NVFP4SwiGLU | NVFP4Experts), count(model, nn.Linear)) == (2, 1)
    model.save_pretrained(folder, max_shard_size="100KB")
    assert torch.equal(logits(load_model(folder, device_map=device)), logits(model))

    decoded = decoded_model(folder)
    for name, weight in decoded.state_dict().items():
        before = parameters[name].float().cpu()
        assert (weight - before).norm() <= 0.11 * before.norm()
    assert_computes(model, decoded)
    assert distance(logits(model), original) > 0.02


@contextlib.contextmanager
def fp16_by_default():
    torch.set_default_dtype(torch.float16)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "setting", [fp16_by_default, lambda: torch.autocast("cpu")], ids=["fp16", "autocast"]
)
@pytest.mark.parametrize("kind", ["phi3", "qwen3_moe"])
def test_torchs_settings_change_nothing(kind, setting, folder):
    expected, converted = logits(quantize_model(build(kind))), build(kind)
    with setting():
        quantize_model(converted).save_pretrained(folder)
        loaded = load_model(folder)
    for model in converted, loaded:
        assert count(model, NVFP4SwiGLU | NVFP4Experts) == 2
        assert torch.equal(logits(model), expected)


def test_a_model_that_asks_whether_it_is_quantised_gets_one_answer(folder):
    model = quantize_model(build("jamba", num_experts=4))
    model.save_pretrained(folder)
    assert torch.equal(logits(load_model(folder)), logits(model))


def test_from_pretrained_itself_reads_a_saved_model(folder):
    model = quantize_model(build("qwen3_moe"))
    model.save_pretrained(folder)
    assert torch.equal(
        logits(transformers.AutoModelForCausalLM.from_pretrained(folder)), logits(model)
    )


def test_the_saved_config_is_modelopts_with_the_checkpoints_names(folder):
    quantize_model(build("mixtral", num_hidden_layers=1), exclude="*.o_proj").save_pretrained(
        folder
    )
    layer = "model.layers.0"
    assert read_config(folder)["quantization_config"] == {
        "quant_method": "modelopt",
        "quant_algo": "W4A16_NVFP4",
        "group_size": 16,
        "ignore": [
            "lm_head",
            "model.embed_tokens",
            f"{layer}.block_sparse_moe.gate",
            f"{layer}.self_attn.o_proj",
        ],
    }
    assert read_tensors(folder)[f"{layer}.block_sparse_moe.experts.3.w3.weight"].shape == (192, 64)


def generate(model, **options):
    tokens = TOKENS.to(model.device)
    options |= {"output_logits": True, "return_dict_in_generate": True}
    result = model.generate(tokens, max_new_tokens=5, do_sample=False, **options)
    assert result.sequences.shape == (2, 17)
    at_once = logits(model, result.sequences)[:, 11:-1]
    assert distance(torch.stack(result.logits, 1).cpu(), at_once) < 0.01


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
def test_generate(kind, cache, folder, device):
    quantize_model(build(kind)).save_pretrained(folder)
    model = load_model(folder, device_map=device)
    generate(model, cache_implementation=cache, disable_compile=True)


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
def test_a_decoding_step_compiles_to_one_graph(kind):
    model, graphs = quantize_model(build(kind, num_hidden_layers=1)), []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    generate(model, cache_implementation="static", compile_config=config)
    (graph,) = graphs
    assert ("gated_gemm" if kind == "qwen3" else "nvfp4_dual_gemm.experts") in graph.code


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
def test_generate_compiles_and_replays_cuda_graphs(kind, folder, monkeypatch):
    quantize_model(build(kind)).save_pretrained(folder)
    model, replays = load_model(folder, device_map="cuda"), []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
    torch.compiler.reset()
    config = transformers.CompileConfig(fullgraph=True)
    generate(model, cache_implementation="static", compile_config=config)
    assert replays


def test_to_moves_it_and_changes_its_dtype(folder, device):
    quantize_model(build("qwen3_moe", torch.bfloat16)).save_pretrained(folder)
    model = load_model(folder)
    assert model.dtype == torch.bfloat16
    model.to(device, torch.float16)
    assert {t.device.type for t in (*model.parameters(), *model.buffers())} == {device}
    assert_computes(model, decoded_model(folder))


def test_it_is_copied_pickled_and_reloaded_from_its_state():
    model, file = quantize_model(build("phi3")), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    other = quantize_model(build("phi3", initializer_range=0.02))
    other.load_state_dict(model.state_dict())
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False), other):
        assert torch.equal(logits(twin), logits(model))


def test_keywords_reach_from_pretrained(folder):
    quantize_model(build("mixtral", torch.bfloat16)).save_pretrained(folder / "inner")
    options = {"attn_implementation": "eager", "use_cache": False, "output_loading_info": True}
    model, report = load_model(folder, subfolder="inner", dtype=torch.float16, **options)
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert {p.dtype for p in model.parameters()} == {torch.float16}
    assert not any(report.values())
    assert_computes(model, decoded_model(folder / "inner"))


def test_a_name_on_the_hub(tmp_path):
    model, repository = quantize_model(build("llama")), tmp_path / "models--someone--small"
    model.save_pretrained(repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    loaded = load_model("someone/small", cache_dir=tmp_path, local_files_only=True)
    assert torch.equal(logits(loaded), logits(model))


def test_a_multimodal_model_whose_checkpoint_has_other_prefixes(folder):
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "image_size": 28}
    config = transformers.LlavaConfig(
        text_config=dict(SIZES),
        vision_config=vision | {"num_attention_heads": 1},
        image_token_index=0,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float16)
    quantize_model(model.eval(), exclude="*.vision_tower").save_pretrained(folder)
    assert "language_model.model.layers.0.mlp.up_proj.weight_scale" in read_tensors(folder)
    loaded = load_model(folder)
    assert (type(loaded), count(loaded, NVFP4SwiGLU)) == (type(model), 2)
    assert_computes(loaded, decoded_model(folder))


def test_it_runs_with_its_unquantised_parts_offloaded(folder, tmp_path):
    model = quantize_model(build("llama"))
    model.save_pretrained(folder)
    places = {"model": "cpu", "lm_head": "disk"}
    offloaded = load_model(folder, device_map=places, offload_folder=tmp_path)
    assert offloaded.lm_head.weight.is_meta
    assert torch.equal(logits(offloaded), logits(model))


def test_an_older_modelopt_export_has_only_its_own_config_file(folder):
    model = quantize_model(build("llama"))
    model.save_pretrained(folder)
    write_config(folder, read_config(folder) | {"quantization_config": None, "dtype": "float32"})
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert load_model(folder).dtype == torch.bfloat16
    assert torch.equal(logits(load_model(folder, dtype=torch.float16)), logits(model))


@pytest.mark.parametrize("has_factors", [False, True])
def test_inputs_follow_the_checkpoint_only_on_a_b200(has_factors, folder, monkeypatch):
    quantize_model(build("llama")).save_pretrained(folder)
    tensors = read_tensors(folder)
    for key in [key for key in tensors if key.endswith("weight_scale_2") and has_factors]:
        tensors[key.replace("weight_scale_2", "input_scale")] = torch.tensor(0.01)
    write_tensors(folder, tensors)
    free, always, never = (load_model(folder, quantize_input=q) for q in (None, True, False))
    assert [inputs_quantised(m) for m in (free, always, never)] == [{False}, {True}, {False}]
    assert torch.equal(logits(free), logits(never))

    monkeypatch.setattr(inputs, "multiplies_in_fp4", lambda device: True)
    assert inputs_quantised(load_model(folder)) == {has_factors}
    moved = [inputs_quantised(m.to("cpu")) for m in (free, always, never)]
    assert moved == [{has_factors}, {True}, {False}]
    assert torch.equal(logits(free), logits(always if has_factors else never))


@pytest.mark.parametrize(
    ("kind", "settings", "operator"),
    [
        ("llama", {"intermediate_size": 128}, "quantized_gated_gemm"),
        ("qwen3_moe", EXPERTS, "quantized_experts"),
    ],
)
def test_a_calibrated_model_stays_in_fp4_on_a_b200(kind, settings, operator, folder, monkeypatch):
    quantize_model(build(kind, **settings)).save_pretrained(folder)
    tensors = read_tensors(folder)
    for key in [key for key in tensors if key.endswith("weight_scale_2")]:
        tensors[key.replace("weight_scale_2", "input_scale")] = torch.tensor(0.01)
    write_tensors(folder, tensors)
    apart = logits(load_model(folder, quantize_input=True))

    monkeypatch.setattr(inputs, "multiplies_in_fp4", lambda device: True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert torch.equal(logits(load_model(folder)), apart)
    assert f"nvfp4_dual_gemm::{operator}" in {event.name for event in profile.events()}


@pytest.mark.parametrize(("major", "minor"), [(8, 0), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0)])
def test_which_gpus_multiply_in_fp4(major, minor, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, minor))
    assert inputs.multiplies_in_fp4(torch.device("cuda")) == (major >= 10)


def test_converting_leaves_routers_odd_sizes_and_what_is_excluded():
    model = build("qwen2_moe", **EXPERTS, shared_expert_intermediate_size=80, num_hidden_layers=1)
    quantize_model(model, exclude=["*.self_attn"], quantize_input=True)
    packed = NVFP4Linear | NVFP4SwiGLU | NVFP4Experts
    assert [name for name, m in model.named_modules() if isinstance(m, packed)] == [
        "model.layers.0.mlp.experts",
        "model.layers.0.mlp.shared_expert",
    ]
    assert type(model.model.layers[0].mlp.shared_expert.down_proj) is nn.Linear
    assert inputs_quantised(model) == {True}


@pytest.mark.parametrize("kind", ["llama", "qwen3", "qwen3_moe"])
def test_packed_weights_count_as_parameters(kind, folder):
    def counts(model):
        return model.num_parameters(), model.model.num_parameters(exclude_embeddings=True)

    expected, model = counts(build(kind)), quantize_model(build(kind))
    model.save_pretrained(folder)
    assert counts(model) == counts(load_model(folder)) == counts(copy.deepcopy(model)) == expected
    assert model.num_parameters(only_trainable=True) == sum(p.numel() for p in model.parameters())


def test_deleting_a_model_frees_its_weights_at_once():
    model = quantize_model(build("llama"))
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("llama", "self_attn.q_proj"),
        ("llama", "mlp"),
        ("llama", "mlp.gate_proj"),
        ("llama", "mlp.act_fn"),
        ("llama", "mlp.down_proj"),
        ("qwen3_moe", "mlp.experts"),
        ("qwen3_moe", "mlp.experts.act_fn"),
    ],
)
def test_hooks_outlive_converting(kind, name):
    model, seen = build(kind), []
    module = model.model.layers[0].get_submodule(name)
    handles = (
        module.register_forward_pre_hook(lambda *_: seen.append("before"), with_kwargs=True),
        module.register_forward_hook(lambda _module, _inputs, y: seen.append(y.shape) or 3 * y),
    )
    logits(model)
    expected, seen[:] = list(seen), []
    quantize_model(model)
    hooked = logits(model)
    assert seen == expected != []
    for handle in handles:
        handle.remove()
    assert distance(logits(model), hooked) > 0.05 and seen == expected
