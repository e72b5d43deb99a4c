"""A load format that makes up weights: the same ones for every engine with the same tensors.

vLLM's own dummy weights are so small that all tokens look alike, and would pick the same experts.
"""

import zlib

import torch
from torch import nn
from vllm.config import ModelConfig
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

FORMAT = "random"
_DECODED_RMS = 2  # Of uniform codes times scales from 0.1 to 1.1.


@register_model_loader(FORMAT)
class RandomLoader(BaseModelLoader):
    def download_model(self, model_config: ModelConfig) -> None:
        pass

    @torch.no_grad()
    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        for name, tensor in model.named_parameters():
            torch.manual_seed(zlib.crc32(name.encode()))
            # Attention averages tokens, and at full strength would make deep layers' inputs alike.
            deviation = model_config.get_hidden_size() ** -0.5 / (4 if "o_proj" in name else 1)
            _fill(name, tensor, deviation)


def _fill(name: str, tensor: torch.Tensor, deviation: float) -> None:
    is_fp8 = tensor.dtype == torch.float8_e4m3fn
    if name.endswith("weight_scale_2"):
        tensor.fill_(deviation / _DECODED_RMS)
    elif name.endswith("weight_scale") and is_fp8:
        tensor.copy_(torch.rand_like(tensor, dtype=torch.float16) + 0.1)
    elif name.endswith("weight_scale"):
        tensor.fill_(deviation)
    elif not name.endswith("weight"):
        return
    elif tensor.dtype == torch.uint8:
        tensor.random_()
    elif tensor.dim() == 1:  # A norm's.
        tensor.fill_(1)
    elif is_fp8:
        tensor.copy_(torch.randn_like(tensor, dtype=torch.float16))
    else:
        tensor.normal_(std=1 if "embed_tokens" in name else deviation)
