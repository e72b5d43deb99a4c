"""Checkpoints that the two producers write, and their weights as the producers decode them."""

import copy

import pytest
import torch
from torch import nn


def _experts_apart(model):
    """compressed-tensors quantises linear layers, so its users first split the experts up."""
    for block in [module for module in model.modules() if hasattr(module, "experts")]:
        stacks = dict(block.experts.named_parameters())
        if "gate_up_proj" in stacks:
            stacks["gate_proj"], stacks["up_proj"] = stacks.pop("gate_up_proj").chunk(2, dim=1)
        block.experts = nn.ModuleList(nn.Module() for _ in stacks["down_proj"])
        for name, stack in stacks.items():
            for expert, weight in zip(block.experts, stack, strict=True):
                expert.add_module(name, nn.Linear(*weight.T.shape, bias=False, device="meta"))
                getattr(expert, name).weight = nn.Parameter(weight.clone())


@torch.no_grad()
def export_compressed(model, folder, groups, ignore=("lm_head",), shard="300KB"):
    """`groups` maps a preset, such as "NVFP4A16", to its targets."""
    package = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    _experts_apart(model)
    config = quantization.QuantizationConfig(config_groups=dict(groups), ignore=list(ignore))
    quantization.apply_quantization_config(model, config)
    for linear in [m for m in model.modules() if hasattr(m, "quantization_scheme")]:
        weight, arguments = linear.weight.float(), linear.quantization_scheme.weights
        factor = generate_gparam(*weight.aminmax()) if arguments.num_bits == 4 else None
        if arguments.strategy == "block":
            padded = nn.functional.pad(weight, (0, -weight.shape[1] % 128, 0, -len(weight) % 128))
            sets = padded.unfold(0, 128, 128).unfold(1, 128, 128).flatten(2)
        else:
            sets = weight.unflatten(1, (-1, arguments.group_size or weight.shape[1]))
        linear.weight_scale.data, _ = calculate_qparams(*sets.aminmax(dim=-1), arguments, factor)
        if factor is not None:
            linear.weight_global_scale.data = factor
        if hasattr(linear, "input_global_scale"):
            linear.input_global_scale.data = generate_gparam(*torch.tensor([-20.0, 20.0]))
    compressor = package.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size=shard, save_original_format=False)
    compressor.update_config(folder)


def decode_compressed(layer):
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize, preset_name_to_scheme

    scales = layer["weight_scale"].float()
    if "weight" in layer:
        preset = "FP8_DYNAMIC" if len(scales) == len(layer["weight"]) else "FP8_BLOCK"
        return dequantize(layer["weight"], scales, args=preset_name_to_scheme(preset, []).weights)
    n, half_k = layer["weight_packed"].shape
    values = unpack_fp4_from_uint8(layer["weight_packed"], n, 2 * half_k, torch.float32)
    arguments = preset_name_to_scheme("NVFP4", []).weights
    return dequantize(values, scales, args=arguments, global_scale=layer["weight_global_scale"])


def export_modelopt(model, folder, recipe, tokens):
    """`recipe` is ModelOpt's name for one, or "mixed": FP8 attention, with an FP8 cache."""
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    config = copy.deepcopy(getattr(quantization, recipe, quantization.NVFP4_DEFAULT_CFG))
    if recipe == "mixed":
        names = "*self_attn*weight_quantizer", "*self_attn*input_quantizer", "*[kv]_bmm_quantizer"
        fp8 = {"num_bits": (4, 3), "axis": None}
        config["quant_cfg"] += [{"quantizer_name": name, "cfg": fp8} for name in names]
    quantization.quantize(model, config, lambda model: model(tokens))
    export_hf_checkpoint(model, export_dir=folder)


def decode_modelopt(layer):
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    weight, scale = layer["weight"], layer["weight_scale"]
    if weight.dtype != torch.uint8:
        return FP8QTensor(weight.shape, torch.float32, weight).dequantize(scale=scale)
    packed = NVFP4QTensor(torch.Size((len(weight), 2 * weight.shape[1])), torch.float32, weight)
    factor = layer["weight_scale_2"]
    return packed.dequantize(scale=scale, double_scale=factor, block_sizes={-1: 16})


def fp8_blocks(shape, block):
    """Random FP8 weights, a power of two for each block, and the values that they stand for."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(shape, generator=generator).to(torch.float8_e4m3fn)
    rows, columns = (torch.arange(size) // side for size, side in zip(shape, block, strict=True))
    scales = 2.0 ** -torch.randint(3, 7, (rows[-1] + 1, columns[-1] + 1), generator=generator)
    return weight, scales, weight.float() * scales[rows][:, columns]
