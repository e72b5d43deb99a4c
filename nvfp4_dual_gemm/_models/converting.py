"""From a 16-bit model to an NVFP4 one."""

from collections import Counter
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from .._library import rules
from .._library.rounding import round_linear, round_weights
from . import forms
from .layers import FusedExperts, PackedLinear, swap
from .quantizer import Quantizer, Scheme
from .saving import export_scheme


def convert(model: Any, exclude: list[str], quantize_input: bool | None) -> None:
    _require_convertible(model)
    kept = _kept(model, exclude)
    layers = {
        name: layer
        for name, module in model.named_modules()
        if module not in kept and (layer := _rounded(name, module, quantize_input))
    }
    if not layers:
        raise ValueError(
            f"model must have a layer to quantise, with N a multiple of {rules.N_MULTIPLE} and K "
            f"of {rules.K_MULTIPLE}, but this {type(model).__name__} has none that is not excluded"
        )
    for name in list(layers):
        swap(model, name, layers.pop(name))
    scheme = Scheme(**export_scheme(model))
    model.hf_quantizer, model.is_quantized = Quantizer(scheme), True
    model.quantization_method = scheme.quant_method
    model.hf_quantizer.postprocess_model(model)  # This fuses the MLPs, as after loading.


def _require_convertible(model: Any) -> None:
    if not isinstance(model, PreTrainedModel):
        raise ValueError(f"model must be a transformers model, but is a {type(model).__name__}")
    if getattr(model, "is_quantized", False):
        raise ValueError(f"model must be unquantised, but uses {model.quantization_method}")
    if getattr(model, "peft_config", None):
        raise ValueError("model must have no adapter, but has a peft_config: merge it first")
    if model.dtype not in rules.HALF_DTYPES:
        raise ValueError(
            f"model must be bf16 or fp16, but is {model.dtype}: load it with dtype=torch.bfloat16"
        )


def _kept(model: Any, exclude: list[str]) -> set[nn.Module]:
    modules = dict(model.named_modules())
    roots = [model.get_output_embeddings()]
    for pattern in exclude:
        matches = [module for name, module in modules.items() if fnmatchcase(name, pattern)]
        if not matches:
            raise ValueError(f"exclude must name modules of the model, but none is {pattern!r}")
        roots += matches
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    for name, module in modules.items():
        if any(uses[id(p)] > 1 for p in module.parameters(recurse=False)):
            roots.append(module)
        elif hasattr(module, "experts"):  # Rounding a router would change the choice of experts.
            roots += [child for child in module.children() if isinstance(child, nn.Linear)]
        elif name.endswith("router") or (
            type(module) is nn.Linear and not forms.is_only_called(model, name)
        ):
            roots.append(module)
    return {module for root in roots if root is not None for module in root.modules()}


def _rounded(name: str, module: Any, quantize_input: bool | None) -> nn.Module | None:
    if type(module) is nn.Linear:
        n, k = module.weight.shape
        if n % rules.N_MULTIPLE or k % rules.K_MULTIPLE or not _is_half(name, module.weight):
            return None
        return PackedLinear(round_linear(name, module, None), quantize_input)
    if not (forms.is_experts(module) and forms.has_plain_experts(module)):
        return None
    down = module.down_proj
    if not (_is_half(name, down) and FusedExperts.takes(down)):
        return None
    if not (gate := forms.experts_gate(module, down.device)):
        return None
    stacks = *module.gate_up_proj.chunk(2, dim=1), down
    return FusedExperts([round_weights(name, stack) for stack in stacks], gate)


def _is_half(name: str, weight: Any) -> bool:
    """A model may keep some of its layers in fp32."""
    if weight.is_meta:
        raise ValueError(f"{name} must be loaded, but is offloaded or on the meta device")
    return weight.dtype in rules.HALF_DTYPES
