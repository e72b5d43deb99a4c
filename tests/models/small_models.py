"""Small random models, their checkpoints, and what their logits must be."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "initializer_range": 0.08,  # Large enough that every layer moves the logits.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
# Each token ranks and weighs all the experts. With fewer, a rounding can change the last choice.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
KINDS = {
    "llama": {"attention_bias": True},
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_moe": EXPERTS,
    "gemma": {},  # tanh GELU, and tied embeddings.
    "phi3": {},  # Gate and up in one tensor.
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 4},  # Renamed while it loads.
}
TOKENS = torch.randint(2, 256, (2, 12), generator=torch.Generator().manual_seed(0))


def build(kind, dtype=torch.float16, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | KINDS.get(kind, {}) | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    model.config.architectures = [type(model).__name__]
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            parameter.data.normal_(std=0.3)
    return model


@torch.no_grad()
def logits(model, tokens=TOKENS):
    return model(tokens.to(model.device), use_cache=False).logits.float().cpu()


def distance(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


def read_tensors(folder):
    files = folder.glob("*.safetensors")
    return {key: t.clone() for file in files for key, t in load_file(file).items()}


def write_tensors(folder, tensors):
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))


def decode_by_definition(layer):
    """ModelOpt's layout, from the format's definition and none of our code."""
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.stack([layer["weight"] & 15, layer["weight"] >> 4], -1).flatten(1).long()
    scales = layer["weight_scale"].float().repeat_interleave(16, 1)
    return torch.cat([magnitudes, -magnitudes])[codes] * scales * layer["weight_scale_2"]


def decoded_model(folder, decode=decode_by_definition):
    """The checkpoint in fp32, loaded by transformers alone, once `decode` has expanded it."""
    tensors, config = read_tensors(folder), read_config(folder)
    for stem in [
        key.removesuffix("weight_scale") for key in tensors if key.endswith(".weight_scale")
    ]:
        keys = [key for key in tensors if key.startswith(stem) and key != stem + "bias"]
        tensors[stem + "weight"] = decode({k[len(stem) :]: tensors.pop(k) for k in keys})
    plain = folder.with_name(folder.name + "-decoded")
    plain.mkdir(exist_ok=True)
    write_tensors(plain, {key: tensor.float().contiguous() for key, tensor in tensors.items()})
    write_config(plain, {k: v for k, v in config.items() if k != "quantization_config"})
    kind = getattr(transformers, config["architectures"][0])
    model, report = kind.from_pretrained(plain, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    return model


def assert_computes(model, decoded, tokens=TOKENS):
    """`model` may be twice as far from `decoded` as its dtype takes `decoded` itself."""
    exact = logits(decoded, tokens)
    for parameter in decoded.parameters():  # Not the rotary frequencies, which stay fp32.
        parameter.data = parameter.data.to(model.dtype)
    error, rounding = (distance(logits(m, tokens), exact) for m in (model, decoded))
    assert error <= 2 * rounding < 0.06, (error, rounding)


def edit_tensors(folder, change):
    write_tensors(folder, change(read_tensors(folder)))


def edit_config(folder, **settings):
    write_config(folder, read_config(folder) | settings)


def without(tensors, *prefixes):
    return {key: tensor for key, tensor in tensors.items() if not key.startswith(prefixes)}


def packed_like(weight, stem, seed=0):
    """Random NVFP4 tensors of a matrix's shape, and of about its size."""
    (n, k), generator = weight.shape, torch.Generator().manual_seed(seed)
    scales = 0.5 + torch.rand(n, k // 16, generator=generator)
    return {
        f"{stem}.weight": torch.randint(256, (n, k // 2), generator=generator).byte(),
        f"{stem}.weight_scale": scales.to(torch.float8_e4m3fn),
        f"{stem}.weight_scale_2": weight.float().std() / 3,
    }


def assert_same_tensors(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key, tensor in theirs.items():
        assert (ours[key].dtype, ours[key].shape) == (tensor.dtype, tensor.shape), key
        assert torch.equal(*(t.flatten().view(torch.uint8) for t in (ours[key], tensor))), key
