"""From a 16-bit model to an NVFP4 one."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .._library import rules
from .._library.layout import GROUP
from .._library.options import InputChoice
from .._library.rounding import HARMLESS_SPREAD, round_together, round_weights
from .experts_interface import first_stack, has_plain_experts, is_experts
from .gate_probes import experts_gate
from .layers import FusedExperts, PackedLayer, PackedLinear, has_hooks, swap
from .quantizer import Quantizer, Scheme
from .schemes import WEIGHT_ONLY
from .weight_reads import is_only_called

# Engines fuse layers that read the same input, such as q, k and v, and keep one weight factor for
# them. Their names vary, so the layers of one module that have one K all share a factor, apart from
# these, which read what another of them computes.
_SECOND_LAYERS = re.compile(
    r"o_proj|out_proj|down_proj|(q|kv)_b_proj|dense|proj|c_proj|fc2|w2|wo|o|output"
)

_log = logging.getLogger("nvfp4_dual_gemm")


def convert(model: Any, exclude: list[str], quantize_input: InputChoice) -> None:
    _require_convertible(model)
    kept = _kept(model, exclude)
    modules = {name: module for name, module in model.named_modules() if module not in kept}
    layers: dict[str, nn.Module] = {}
    for group in _fused_groups({n: m for n, m in modules.items() if _is_roundable_linear(n, m)}):
        weights = {f"{name}.weight": linear.weight for name, linear in group.items()}
        if _can_share_a_factor(weights):
            for name, projection in zip(group, round_together(weights), strict=True):
                layers[name] = PackedLinear(
                    replace(projection, bias=group[name].bias), quantize_input
                )
    for name, module in modules.items():
        if is_experts(module) and (experts := _rounded_experts(name, module, quantize_input)):
            layers[name] = experts
    if not layers and not any(isinstance(module, PackedLayer) for module in model.modules()):
        raise ValueError(
            f"model must have a layer to quantise, with N a multiple of {rules.N_MULTIPLE} and K "
            f"of {rules.K_MULTIPLE}, but this {type(model).__name__} has none that is not excluded"
        )
    for name in list(layers):
        swap(model, name, layers.pop(name))
    scheme = Scheme(quant_method="modelopt", quant_algo=WEIGHT_ONLY, group_size=GROUP)
    model.hf_quantizer, model.is_quantized = Quantizer(scheme), True
    model.quantization_method = scheme.quant_method
    model.hf_quantizer.postprocess_model(model)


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
            type(module) is nn.Linear and not is_only_called(model, name)
        ):
            roots.append(module)
    return {module for root in roots if root is not None for module in root.modules()}


def _is_roundable_linear(name: str, module: Any) -> bool:
    if type(module) is not nn.Linear:
        return False
    n, k = module.weight.shape
    if n % rules.N_MULTIPLE or k % rules.K_MULTIPLE or not _is_half(name, module.weight):
        return False
    if others := [key for key in module.state_dict() if key not in ("weight", "bias")]:
        raise ValueError(f"{name} must be a plain linear layer, but has {others[0]}")
    _require_own_forward(name, module)
    return True


def _fused_groups(linears: Mapping[str, Any]) -> Iterable[dict[str, Any]]:
    groups: dict[tuple[str, int], dict[str, Any]] = {}
    for name, linear in linears.items():
        # An indexer's projections are fused with its attention's, and `linear` is a wrapped layer.
        owner, _, leaf = re.sub(r"\.indexer(?=\.)|\.linear$", "", name).rpartition(".")
        is_alone = _SECOND_LAYERS.fullmatch(leaf) or leaf.isdigit()
        groups.setdefault((name if is_alone else owner, linear.in_features), {})[name] = linear
    return groups.values()


def _rounded_experts(name: str, module: Any, quantize_input: InputChoice) -> nn.Module | None:
    if not has_plain_experts(module) or not _is_half(name, down := module.down_proj):
        return None
    is_odd = any(size % rules.K_MULTIPLE for size in down.shape[1:])
    if is_odd or any(map(has_hooks, module.children())):
        return None
    if not (gate := experts_gate(module, down.device)):
        return None
    _require_own_forward(name, module)
    first = first_stack(module)
    halves = getattr(module, first).chunk(1 + module.has_gate, dim=1)
    firsts = {f"{name}.{first}" + "'s up" * half: t for half, t in enumerate(halves)}
    if not _can_share_a_factor(firsts):
        return None
    projections = *round_together(firsts), round_weights(f"{name}.down_proj", down)
    return FusedExperts(projections, gate, quantize_input)


def _can_share_a_factor(weights: Mapping[str, Tensor]) -> bool:
    """One factor would spoil the far smaller of two matrices. Two would mislead an engine."""
    norms = (torch.linalg.vector_norm(w.detach(), torch.inf, (-2, -1)) for w in weights.values())
    sizes = torch.stack([norm.float().cpu() for norm in norms])
    if sizes.isfinite().all() and ((sizes > 0) & (sizes * HARMLESS_SPREAD < sizes.amax(0))).any():
        _log.warning(
            f"nvfp4_dual_gemm: {' and '.join(weights)} stay 16-bit, since they must share a "
            f"factor, and one is more than {HARMLESS_SPREAD:.0f} times larger than another"
        )
        return False
    return True


def _require_own_forward(name: str, module: Any) -> None:
    """accelerate wraps it, and transformers may put in a kernel that computes the same."""
    forward = vars(module).get("_old_forward", module.forward)
    is_own = getattr(forward, "__func__", None) is type(module).forward
    if not (is_own or hasattr(module, "kernel_layer_name")):
        raise ValueError(f"{name} must be a plain layer, but its forward is replaced: exclude it")


def _is_half(name: str, weight: Any) -> bool:
    """A model may keep some of its layers in fp32."""
    if weight.is_meta:
        raise ValueError(f"{name} must be loaded, but is offloaded or on the meta device")
    return weight.dtype in rules.HALF_DTYPES
