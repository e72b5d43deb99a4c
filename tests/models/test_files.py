"""Whole models and single layers find the same files, as people leave them, or name the fault."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import save_file
from small_models import build, edit_config, logits, read_tensors

from nvfp4_dual_gemm import NVFP4Linear, load_model, quantize_model

INDEX = "model.safetensors.index.json"
Q = "model.layers.1.self_attn.q_proj"
X = torch.randn(3, 128, generator=torch.Generator().manual_seed(0)).half()


@pytest.fixture(scope="module")
def model():
    model = quantize_model(build("llama"))
    model.generation_config.eos_token_id = [5, 7]
    return model


@pytest.fixture
def shards(model, folder):
    model.save_pretrained(folder, max_shard_size="100KB")
    return folder


def assert_both_read(folder, model):
    loaded = load_model(folder)
    assert torch.equal(logits(loaded), logits(model))
    assert torch.equal(NVFP4Linear.from_checkpoint(folder, Q)(X), model.get_submodule(Q)(X))
    return loaded


def assert_both_refuse(folder, words, kind=ValueError):
    for read in (load_model, lambda folder: NVFP4Linear.from_checkpoint(folder, Q)):
        with pytest.raises(kind, match=words):
            read(folder)


def edit_index(folder, change):
    file = folder / INDEX
    file.write_text(json.dumps(change(json.loads(file.read_text()))))


def test_shards_with_no_index(model, shards):
    (shards / INDEX).unlink()
    assert_both_read(shards, model)


def test_an_index_with_no_metadata(model, shards):
    edit_index(shards, lambda index: {"weight_map": index["weight_map"]})
    assert_both_read(shards, model)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_windows_saved(encoding, model, shards):
    for file in shards.glob("*.json"):
        file.write_text(file.read_text(), encoding, newline="\r\n")
    loaded = assert_both_read(shards, model)
    assert loaded.generation_config.eos_token_id == [5, 7]
    assert loaded.name_or_path == str(shards)


@pytest.mark.parametrize("name", [INDEX, "config.json"])
@pytest.mark.parametrize("kept", [0, 30])
def test_a_file_cut_short(name, kept, shards):
    (shards / name).write_bytes((shards / name).read_bytes()[:kept])
    assert_both_refuse(shards, f"{name} is truncated")


@pytest.mark.parametrize("index", [{}, {"weight_map": {}}, {"weight_map": [Q]}], ids=str)
def test_an_index_with_no_map(index, shards):
    edit_index(shards, lambda _: index)
    assert_both_refuse(shards, f"{INDEX} is not a safetensors index")


def test_an_index_that_points_out_of_its_folder(shards):
    edit_index(shards, lambda index: {"weight_map": {f"{Q}.weight": "../other.safetensors"}})
    assert_both_refuse(shards, "must name files inside its folder")


def test_a_shard_that_is_gone(shards):
    name = json.loads((shards / INDEX).read_text())["weight_map"][f"{Q}.weight"]
    (shards / name).unlink()
    assert_both_refuse(shards, f"{name} does not exist", FileNotFoundError)


def test_shards_saved_over_a_single_file(model, folder):
    quantize_model(build("llama", initializer_range=0.02)).save_pretrained(folder)
    model.save_pretrained(folder, max_shard_size="100KB")
    both = rf"model\.safetensors and the shards of {INDEX}"
    assert_both_refuse(folder, both)
    with pytest.raises(ValueError, match=both):
        transformers.AutoModelForCausalLM.from_pretrained(folder)
    (folder / INDEX).unlink()
    assert_both_refuse(folder, r"in both .*-of-.* and .*model\.safetensors")
    (folder / "model.safetensors").unlink()
    assert_both_read(folder, model)


def test_a_single_file_saved_over_shards(model, folder):
    older = quantize_model(build("llama", initializer_range=0.02))
    older.save_pretrained(folder, max_shard_size="100KB")
    model.save_pretrained(folder)
    assert_both_read(folder, model)


def test_other_weights_in_the_folder(model, folder):
    older = quantize_model(build("llama", initializer_range=0.02))
    model.save_pretrained(folder)
    save_file(read_tensors(folder), folder / "consolidated.safetensors")
    older.save_pretrained(folder.with_name("older"))
    shutil.copy(folder.with_name("older") / "model.safetensors", folder / "model.old.safetensors")
    assert_both_read(folder, model)
    assert torch.equal(logits(load_model(folder, variant="old")), logits(older))
    (folder / "model.safetensors").rename(folder / "model.new.safetensors")
    (folder / "consolidated.safetensors").unlink()
    assert torch.equal(logits(load_model(folder, variant="new")), logits(model))


def test_with_no_generation_config_the_models_config_serves(shards):
    (shards / "generation_config.json").unlink()
    edit_config(shards, eos_token_id=9)
    assert load_model(shards).generation_config.eos_token_id == 9


def test_shards_on_the_hub(model, tmp_path):
    repository = tmp_path / "models--someone--small"
    model.save_pretrained(repository / "snapshots" / ("a" * 40), max_shard_size="100KB")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    loaded = load_model("someone/small", cache_dir=tmp_path, local_files_only=True)
    assert torch.equal(logits(loaded), logits(model))
    assert loaded.generation_config.eos_token_id == [5, 7]


def test_one_call_lets_a_fresh_process_take_a_path(model, shards, pytestconfig):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({str(token): token for token in range(256)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(shards)
    script = (
        "import sys, transformers, nvfp4_dual_gemm\n"
        "nvfp4_dual_gemm.register_with_transformers()\n"
        "generate = transformers.pipeline('text-generation', sys.argv[1], device='cpu')\n"
        "print(*generate('9 8', max_new_tokens=4, return_tensors=True, do_sample=False)[0]"
        "['generated_token_ids'])"
    )
    command = [sys.executable, "-c", script, shards]
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True)
    tokens = model.generate(torch.tensor([[9, 8]]), max_new_tokens=4, do_sample=False)
    assert list(map(int, output.split())) == tokens[0].tolist()
