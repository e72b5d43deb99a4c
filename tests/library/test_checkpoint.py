"""Checkpoints: every layout that loads, and what is refused."""

import json
import re
from functools import partial

import pytest
import torch
from library_data import PREFIX, Checkpoint, Experts, X, assert_close, randn, same_bits, save
from safetensors.torch import save_file

from nvfp4_dual_gemm import NVFP4Experts, NVFP4Linear, NVFP4SwiGLU

pytestmark = pytest.mark.usefixtures("as_on_a_b200")

GATE, UP = f"{PREFIX}.gate_proj.", f"{PREFIX}.up_proj."
GELU = {"activation": "gelu_tanh"}


@pytest.mark.parametrize("input_factor", [2**-9, None])
@pytest.mark.parametrize("names", [("gate_proj", "up_proj"), ("gate_up_proj",), ("w1", "w3")])
@pytest.mark.parametrize("layout", ["modelopt", "compressed-tensors"])
def test_every_layout(layout, names, input_factor, load, device):
    for factors in ((0.75, 1.5), (0.75, 0.75)):
        checkpoint = Checkpoint(factors=factors, input_factor=input_factor)
        module = load(checkpoint.tensors(layout, names)).to(device)
        assert_close(module(X.to(device)), checkpoint.expected(X))


def test_the_larger_of_two_input_factors_serves_both(load):
    checkpoint = Checkpoint(input_factor=0.003)
    tensors = checkpoint.tensors() | {GATE + "input_scale": torch.tensor(1e-5)}
    assert_close(load(tensors)(X), checkpoint.expected(X))


@pytest.fixture
def shards(tmp_path):
    """Alternate keys in two files, and a third file that is listed but is of no use and absent."""
    tensors = Checkpoint().tensors() | {"model.layers.10.mlp.gate_proj.bias": torch.ones(1)}
    homes = {key: f"part-{i % 2}.safetensors" for i, key in enumerate(tensors)}
    for file in set(homes.values()):
        save_file({key: t for key, t in tensors.items() if homes[key] == file}, tmp_path / file)
    index = {"weight_map": homes | {"lm_head.weight": "part-2.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    return tmp_path


def test_sharded_files_with_and_without_their_index(shards):
    index, right = shards / "model.safetensors.index.json", Checkpoint().expected(X)
    assert_close(NVFP4SwiGLU.from_checkpoint(str(index), PREFIX + ".")(X), right)
    assert_close(NVFP4SwiGLU.from_checkpoint(shards, PREFIX)(X), right)
    index.unlink()
    assert_close(NVFP4SwiGLU.from_checkpoint(shards, PREFIX)(X), right)


@pytest.mark.parametrize("kept", [0, 20, -1])
@pytest.mark.parametrize("name", ["part-1.safetensors", "model.safetensors.index.json"])
def test_a_truncated_file_is_named(name, kept, shards):
    (shards / name).write_bytes((shards / name).read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"{name} is truncated"):
        NVFP4SwiGLU.from_checkpoint(shards, PREFIX)


def test_a_missing_file_or_layer_is_named(shards):
    with pytest.raises(ValueError, match=r"must hold model\.layers\.7\.mlp\.gate_proj and"):
        NVFP4SwiGLU.from_checkpoint(shards, "model.layers.7.mlp")
    (shards / "part-0.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"part-0\.safetensors does not exist"):
        NVFP4SwiGLU.from_checkpoint(shards, PREFIX)


@pytest.mark.parametrize("layout", ["modelopt", "compressed-tensors"])
def test_each_missing_key_is_named(layout, load):
    tensors = Checkpoint().tensors(layout)
    for key in tensors:
        with pytest.raises(ValueError, match=f"lacks {key}"):
            load({other: t for other, t in tensors.items() if other != key})


def zeros(*shape, dtype=torch.float8_e4m3fn):
    return torch.zeros(shape, dtype=dtype)


# A key, what stands there instead, and what the error must say after naming it.
FOREIGN = {
    "bias": (UP + "bias", torch.ones(136), "is a bias"),
    "unquantised": (GATE + "weight", randn(136, 192), "unquantised or uses another scheme"),
    "fp8": (GATE + "weight", zeros(136, 192), "but is torch.float8_e4m3fn"),
    "int4": (GATE + "weight_packed", zeros(136, 24, dtype=torch.int32), "but is torch.int32"),
    "mxfp4": (GATE + "weight_scale", zeros(136, 6, dtype=torch.uint8), "another scheme"),
    "groups_of_32": (UP + "weight_scale", zeros(136, 6), "one scale for 16 weights"),
    "awq": (GATE + "pre_quant_scale", torch.ones(192), "cannot be ignored"),
    "experts": (GATE + "weight", zeros(2, 136, 96, dtype=torch.uint8), r"must be \(N, K/2\)"),
    "factor_per_row": (UP + "weight_scale_2", torch.ones(136), "must be one float"),
    "uncalibrated": (UP + "input_scale", torch.tensor(0.0), "must be positive and finite"),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_what_is_not_plain_nvfp4_is_named(name, load):
    key, tensor, words = FOREIGN[name]
    with pytest.raises(ValueError, match=f"{key} .*{words}"):
        load(Checkpoint().tensors() | {key: tensor})


@pytest.fixture(params=["swiglu", "linear", "experts"])
def layer(request):
    """Each kind's tensors, a projection among them, and what loads them from a folder."""
    if request.param == "linear":
        return Checkpoint().tensors(), UP, partial(NVFP4Linear.from_checkpoint, prefix=UP)
    kind = NVFP4SwiGLU if request.param == "swiglu" else NVFP4Experts
    read = partial(kind.from_checkpoint, prefix=PREFIX, activation="silu")
    if kind is NVFP4Experts:
        return Experts().apart(PREFIX), f"{PREFIX}.3.down_proj.", read
    return Checkpoint().tensors(), UP, read


@pytest.mark.parametrize("byte", [0x7F, 0xFF, 0xB8, 0x80])
def test_a_bad_block_scale_is_named_with_its_place(byte, layer, tmp_path):
    tensors, stem, read = layer
    tensors[stem + "weight_scale"].view(torch.uint8)[5, 2] = byte
    with pytest.raises(ValueError, match=rf"{stem}weight_scale .*0x{byte:X}\), at \(5, 2\)"):
        read(save(tmp_path, tensors))


def modelopt(**scheme):
    return {"hf_quant_config": {"quantization": scheme}}


def in_config(**scheme):
    return {"config": {"quantization_config": scheme}}


def mixed(algorithm, **others):
    names = f"{PREFIX}.up_proj", f"{PREFIX}.3.down_proj"
    layers = {name: {"quant_algo": algorithm} | others for name in names}
    layers[f"{PREFIX}_other"] = {"quant_algo": "FP8"}
    return modelopt(quant_algo="MIXED_PRECISION", quantized_layers=layers)


ROTATED = {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}
OTHER_SCHEMES = {
    "ComfyUI": {"header": {"_quantization_metadata": "{}"}},
    "header of": {"header": {"quantization_config": '{"quant_algo": "W4A8_MXFP4_FP8"}'}},
    "has 'W4A8_NVFP4_FP8'": modelopt(quant_algo="W4A8_NVFP4_FP8"),
    "has weight_scale_encoding": mixed("NVFP4", weight_scale_encoding="csf"),
    "group_size 16": modelopt(quant_algo="NVFP4", group_size=32),
    "proj in hf_quant_config.json must": mixed("W4A8_NVFP4_FP8"),
    "has 'NVFP4_SVD'": in_config(quant_method="modelopt", quant_algo="NVFP4_SVD"),
    "has 'quark'": in_config(quant_method="quark"),
    "has 'pack-quantized'": in_config(quant_method="compressed-tensors", format="pack-quantized"),
    "each transform": in_config(quant_method="compressed-tensors", transform_config=ROTATED),
    "must hold a JSON object": {"config": []},
}


@pytest.mark.parametrize("words", OTHER_SCHEMES)
def test_another_scheme_under_our_keys_is_named(words, layer, tmp_path):
    tensors, _, read = layer
    with pytest.raises(ValueError, match=re.escape(words)):
        read(save(tmp_path, tensors, **OTHER_SCHEMES[words]))


@pytest.mark.parametrize(
    "description",
    [
        modelopt(quant_algo="NVFP4", group_size=16, kv_cache_quant_algo="FP8"),
        modelopt(quant_algo="W4A16_NVFP4") | in_config(quant_method="fp8"),
        mixed("NVFP4"),
        in_config(quant_method="compressed-tensors", format="nvfp4-pack-quantized"),
    ],
)
def test_nvfp4_described_loads_as_it_does_undescribed(description, layer, tmp_path):
    tensors, _, read = layer
    expected = read(save(tmp_path, tensors)).state_dict()
    state = read(save(tmp_path, tensors, **description)).state_dict()
    assert all(same_bits(state[key], t) for key, t in expected.items())


@pytest.mark.parametrize(
    ("config", "gate"),
    [
        ({"hidden_act": "swish", "swiglu_limit": None, "mlp_multipliers": [1.0, 1.0]}, {}),
        ({"hidden_act": "silu", "swiglu_limit": 10}, {"limit": 10}),
        ({"hidden_act": "gelu_new"}, GELU),
        ({"hidden_act": "gelu", "hidden_activation": "gelu_fast"}, GELU),
        ({"text_config": {"hidden_activation": "gelu_pytorch_tanh"}}, GELU),
        ({"model_type": "qwen2_5_vl", "vision_config": {"hidden_act": "relu"}}, {}),
        ({"model_type": "llama"}, {}),
        ({"model_type": "gemma3_text"}, GELU),
        ({"model_type": "gemma3", "text_config": {"hidden_size": 192}}, GELU),
        ({"model_type": "gemma2", "hidden_act": "gelu", "hidden_activation": None}, GELU),
        ({"model_type": "gemma", "hidden_act": "gelu"}, GELU),
        ({"model_type": "llava", "text_config": {"model_type": "mistral"}}, {}),
        ({"model_type": "deepseek_v4", "swiglu_limit": 0.5}, {"limit": 0.5}),
        ({"model_type": "hy_v4", "swiglu_limit": 0.5}, {}),  # It clamps only its experts.
        ({"model_type": "bailing_hybrid", "expert_swiglu_limit_list": [0, 0]}, {}),
    ],
    ids=str,
)
def test_the_gate_is_the_configs(config, gate, tmp_path):
    save(tmp_path, Checkpoint().tensors(), config=config)
    file = tmp_path / "config.json"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes())  # As Windows saves it.
    module = NVFP4SwiGLU.from_checkpoint(tmp_path / "model.safetensors", PREFIX)
    assert_close(module(X), Checkpoint().expected(X, **gate))


@pytest.mark.parametrize(
    "config",
    [
        {"hidden_act": "gelu"},
        {"hidden_activation": "relu2"},
        {"swiglu_alpha": 1.702},
        {"swiglu_limits": [0, 7]},
        {"activation_sparsity_pattern": [0.95, 0.0]},
    ],
    ids=str,
)
def test_another_gate_is_refused_unless_it_is_overridden(config, tmp_path):
    save(tmp_path, Checkpoint().tensors(), config=config | {"swiglu_limit": 1})
    with pytest.raises(ValueError, match=next(iter(config))):
        NVFP4SwiGLU.from_checkpoint(tmp_path, PREFIX)
    module = NVFP4SwiGLU.from_checkpoint(tmp_path, PREFIX, activation="silu", limit=torch.inf)
    assert_close(module(X), Checkpoint().expected(X))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, "no config.json"),
        ({"hidden_size": 192}, "names its gate"),
        ({"model_type": "dory", "hidden_act": "silu"}, "model_type dory"),
        ({"model_type": "not_yet_invented", "hidden_act": "silu"}, "not_yet_invented"),
        ({"hidden_act": "silu", "temperature": 2}, "has temperature"),
        ({"model_type": "bailing_hybrid", "expert_swiglu_limit_list": [0, 4]}, "limit_list"),
        ({"model_type": "qwen3_moe", "swiglu_limit": 7}, "swiglu_limit = 7"),
        ({"model_type": "llama", "mlp_clip": 7}, "mlp_clip = 7"),
        ({"model_type": "gemma3n_text"}, "gemma3n_text"),
        ({"model_type": "gpt_oss", "hidden_act": "silu"}, "gpt_oss"),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", [NVFP4SwiGLU, NVFP4Experts])
def test_a_gate_is_never_guessed(kind, config, cause, tmp_path):
    tensors = Checkpoint().tensors() if kind is NVFP4SwiGLU else Experts().apart(PREFIX)
    save(tmp_path, tensors, **({} if config is None else {"config": config}))
    with pytest.raises(ValueError, match=f"{cause}.* pass `activation`"):
        kind.from_checkpoint(tmp_path, PREFIX)
    layer = kind.from_checkpoint(tmp_path, PREFIX, activation="gelu_tanh", limit=3)
    assert (layer.activation, layer.limit) == ("gelu_tanh", 3)


def test_naming_the_activation_does_not_settle_a_clamp(tmp_path):
    config = {"model_type": "bailing_hybrid", "share_expert_swiglu_limit_list": [0, 4]}
    save(tmp_path, Checkpoint().tensors(), config=config)
    with pytest.raises(ValueError, match="share_expert_swiglu_limit_list"):
        NVFP4SwiGLU.from_checkpoint(tmp_path, PREFIX, activation="silu")


def test_a_model_that_clamps_only_its_experts(tmp_path):
    tensors = Experts().apart("model.layers.1.mlp.experts")
    save(tmp_path, tensors, config={"model_type": "hy_v4"})
    assert NVFP4Experts.from_checkpoint(tmp_path, f"{PREFIX}.experts").limit == 10
    assert NVFP4SwiGLU.from_checkpoint(tmp_path, f"{PREFIX}.experts.2").limit == 10


def test_another_tower_does_not_get_the_language_models_gate(tmp_path):
    tensors = {f"projector.{key}": t for key, t in Checkpoint().tensors().items()}
    save(tmp_path, tensors, config={"text_config": {"model_type": "llama"}})
    with pytest.raises(ValueError, match="not known to be part of the language model"):
        NVFP4SwiGLU.from_checkpoint(tmp_path, f"projector.{PREFIX}")


@pytest.mark.parametrize("name", ["suv_gate", "ffn_sub_norm.weight", "act_fn.alpha"])
def test_a_tensor_beside_gate_and_up_is_refused(name, load):
    with pytest.raises(ValueError, match=f"{PREFIX}.{name} is no part of a plain gated MLP"):
        load(Checkpoint().tensors() | {f"{PREFIX}.{name}": torch.ones(136)})


def test_down_may_be_of_another_scheme(tmp_path):
    tensors = Checkpoint().tensors() | {f"{PREFIX}.down_proj.weight": zeros(192, 136)}
    layers = {f"{PREFIX}.down_proj": {"quant_algo": "FP8"}}
    save(tmp_path, tensors, **modelopt(quant_algo="MIXED_PRECISION", quantized_layers=layers))
    module = NVFP4SwiGLU.from_checkpoint(tmp_path, PREFIX, activation="silu")
    assert_close(module(X), Checkpoint().expected(X))


EXPERT_LAYOUTS = {
    "a router's bias": lambda t: t | {f"{PREFIX}.e_score_correction_bias": torch.ones(5)},
    "the projection first": lambda t: {
        re.sub(r"mlp\.(\d)\.(\w+)", r"mlp.\2.\1", key): tensor for key, tensor in t.items()
    },
}


@pytest.mark.parametrize("layout", EXPERT_LAYOUTS)
def test_experts_stored_with(layout, tmp_path):
    experts = Experts()
    save(tmp_path, EXPERT_LAYOUTS[layout](experts.apart(PREFIX)), config={"model_type": "laguna"})
    inputs = experts.inputs(9, 2)
    experts.assert_right(NVFP4Experts.from_checkpoint(tmp_path, PREFIX)(*inputs), *inputs)


def test_experts_without_a_gate(tmp_path):
    tensors = {key: t for key, t in Experts().apart(PREFIX).items() if "gate" not in key}
    save(tmp_path, tensors, config={"model_type": "nemotron_h"})
    assert NVFP4Experts.from_checkpoint(tmp_path, PREFIX).activation == "relu2"


def test_an_index_that_lies_is_refused(layer, tmp_path):
    tensors, stem, read = layer
    homes = dict.fromkeys([*tensors, stem + "input_scale"], "model.safetensors")
    tensors = {key: t for key, t in tensors.items() if key != stem + "input_scale"}
    save(tmp_path, tensors, **{"model.safetensors.index": {"weight_map": homes}})
    with pytest.raises(ValueError, match=f"lists {stem}input_scale in .*, which lacks it"):
        read(tmp_path)


@pytest.mark.parametrize("indexed", [False, True])
def test_a_folder_copied_from_a_mac(indexed, shards):
    if not indexed:
        (shards / "model.safetensors.index.json").unlink()
    for file in list(shards.iterdir()):
        file.with_name(f"._{file.name}").write_bytes(b"\0\5\26\7" + bytes(100))
    assert_close(NVFP4SwiGLU.from_checkpoint(shards, PREFIX)(X), Checkpoint().expected(X))
