"""Checkpoints: every layout that loads, and what is refused."""

import json
import re

import pytest
import torch
from library_data import PREFIX, Checkpoint, Experts, X, assert_close, randn, same_bits, save
from safetensors.torch import save_file

from nvfp4_dual_gemm import NVFP4Experts, NVFP4Linear, NVFP4SwiGLU

pytestmark = pytest.mark.usefixtures("as_on_a_b200")

GATE, UP = f"{PREFIX}.gate_proj.", f"{PREFIX}.up_proj."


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
    if request.param == "experts":
        stem = f"{PREFIX}.3.down_proj."
        return Experts().apart(PREFIX), stem, lambda at: NVFP4Experts.from_checkpoint(at, PREFIX)
    kind, prefix = (NVFP4SwiGLU, PREFIX) if request.param == "swiglu" else (NVFP4Linear, UP)
    return Checkpoint().tensors(), UP, lambda at: kind.from_checkpoint(at, prefix)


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


def mixed(algorithm):
    names = f"{PREFIX}.up_proj", f"{PREFIX}.3.down_proj"
    layers = {name: {"quant_algo": algorithm} for name in names}
    layers[f"{PREFIX}_other"] = {"quant_algo": "FP8"}
    return modelopt(quant_algo="MIXED_PRECISION", quantized_layers=layers)


ROTATED = {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}
OTHER_SCHEMES = {
    "ComfyUI": {"header": {"_quantization_metadata": "{}"}},
    "header of": {"header": {"quantization_config": '{"quant_algo": "W4A8_MXFP4_FP8"}'}},
    "has 'W4A8_NVFP4_FP8'": modelopt(quant_algo="W4A8_NVFP4_FP8"),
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
        ({"hidden_act": "gelu_new"}, {"activation": "gelu_tanh"}),
        ({"hidden_act": "gelu", "hidden_activation": "gelu_fast"}, {"activation": "gelu_tanh"}),
        ({"text_config": {"hidden_activation": "gelu_pytorch_tanh"}}, {"activation": "gelu_tanh"}),
        ({"vision_config": {"hidden_act": "relu"}}, {}),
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
