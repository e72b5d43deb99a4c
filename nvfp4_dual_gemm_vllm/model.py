"""Start-up, for a whole model: packs its layers one by one, loads their kernels, and says so."""

from collections import Counter, defaultdict
from typing import Any

import torch
from torch import nn
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4EmbeddingMethod
from vllm.model_executor.model_loader.reload.layerwise import LAYERWISE_INFO
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator

from nvfp4_dual_gemm import NVFP4Experts, NVFP4SwiGLU, prepare

from . import NAME

logger = init_logger(f"vllm.{NAME}")


class NoReload(nn.Module, WeightReloadValidator):
    def validate_weight_reload(self) -> None:
        raise ValueError(f"{NAME} cannot reload weights: they are packed once, at start-up")


def around(layer: nn.Module) -> nn.Module:
    """vLLM hands a method only its layer, but keeps a list of all the modules that it has built."""
    holders = (module for module in list(LAYERWISE_INFO) if layer in module.modules())
    return max(holders, key=lambda module: len(list(module.modules())))


def pack(model: nn.Module, ours: type[Any], dtype: torch.dtype) -> None:
    """Gives each layer whose method is one of `ours` a library layer, as its child `packed`."""
    layers, owners = [], defaultdict(list)
    for name, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        if isinstance(method, ours):
            layers.append(module)
        elif _has_nvfp4(module) and not isinstance(method, ModelOptNvFp4EmbeddingMethod):
            raise ValueError(f"{NAME} cannot serve {name}, for which the model picks the kernels")
        for child in module.children():
            owners[child].append(module)

    for layer in layers:
        layer.packed = layer.quant_method.pack(layer, owners[layer])
        layer.no_reload = NoReload()
        # LoRA and MLA read a layer's device from its weight. Any other use of this one fails.
        layer.weight = next(layer.packed.buffers()).new_empty(0, dtype=torch.uint8)

    kernels = _prepare(layers, dtype)
    if get_tensor_model_parallel_rank() == 0:
        counts = Counter(map(_describe, layers))
        served = ", ".join(f"{count} x {kind}" for kind, count in counts.items())
        logger.info("%s serves %s on %s", NAME, served, kernels)


def _has_nvfp4(module: nn.Module) -> bool:
    names = (name for name, _ in module.named_parameters(recurse=False))
    return any(name.endswith(("weight_scale_2", "weight_global_scale")) for name in names)


def _prepare(layers: list[Any], dtype: torch.dtype) -> str:
    operations = defaultdict(set)
    for layer in layers:
        operations[layer.packed.quantize_input].add(_operation(layer.packed))
    device = layers[0].weight.device
    kernels = {
        prepare(device, dtype, operations=sorted(names), quantize_input=quantize_input)
        for quantize_input, names in operations.items()
    }
    return " and ".join(sorted(kernels))


def _operation(packed: nn.Module) -> str:
    if isinstance(packed, NVFP4Experts):
        return "ungated_experts" if packed.gate_proj is None else "experts"
    return "gated_gemm" if isinstance(packed, NVFP4SwiGLU) else "gemm"


def _describe(layer: Any) -> str:
    name = layer.quant_method.prefix.rpartition(".")[2]
    if isinstance(layer.packed, NVFP4SwiGLU):
        name += f" with its {layer.packed.activation}"
    return f"{name} (quantize_input={choice})" if (choice := layer.packed.quantize_input) else name
