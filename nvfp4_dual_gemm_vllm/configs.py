"""vLLM's own configs, with our methods for the layers that they find to be NVFP4.

They stay instances of vLLM's classes, under vLLM's names, because models test for both.
"""

from typing import Any, ClassVar

import torch
from torch import nn
from vllm import envs
from vllm.model_executor.layers.quantization import (
    QuantizationConfig,
    get_quantization_config,
    modelopt,
)
from vllm.model_executor.layers.quantization.compressed_tensors import (
    compressed_tensors,
    schemes,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_nvfp4 as compressed_experts,
)
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import kNvfp4Static
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from . import NAME
from .experts import ModelOptNVFP4ExpertsMethod, NVFP4ExpertsMethod
from .linear import NVFP4LinearMethod
from .method import COMPRESSED, GROUP, MODELOPT

# These build their experts without asking the config.
_SELF_SERVING = ("MuseSpark", "NemotronShortcut")


class _Serving(QuantizationConfig):
    def has_nvfp4(self) -> bool:
        return True

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    def maybe_update_config(self, model_name: str, hf_config: Any, revision: str | None) -> None:
        if envs.VLLM_BATCH_INVARIANT:
            raise ValueError(
                f"{NAME} does not work with VLLM_BATCH_INVARIANT: the number of tokens picks the "
                "kernel, and so the order of a sum"
            )
        for architecture in hf_config.architectures or ():
            if architecture.startswith(_SELF_SERVING):
                raise ValueError(f"{NAME} cannot serve {architecture}, which picks its own kernels")
        if not self.has_nvfp4():
            raise ValueError(f"{NAME} needs NVFP4 layers, but {model_name} has none")

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        with skip_checkpoint_backend_selection():
            theirs = super().get_quant_method(layer, prefix)
        return _ours(theirs, layer, prefix) or super().get_quant_method(layer, prefix)


class ModelOpt(_Serving, modelopt.ModelOptNvFp4Config):
    pass


class ModelOptMixed(_Serving, modelopt.ModelOptMixedPrecisionConfig):
    """Older ones list their layers only in hf_quant_config.json, which we must read ourselves."""

    UNLISTED: ClassVar = {"": {"quant_algo": ""}}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
        return super().from_config({"quantized_layers": cls.UNLISTED} | config)

    def maybe_update_config(self, model_name: str, hf_config: Any, revision: str | None) -> None:
        if self.quantized_layers is self.UNLISTED:
            file = get_hf_file_to_dict("hf_quant_config.json", model_name, revision)
            if file is None:
                raise ValueError(
                    f"{model_name} has no quantized_layers, and no hf_quant_config.json"
                )
            self.__dict__.update(vars(self.from_config(file)))
        super().maybe_update_config(model_name, hf_config, revision)

    def has_nvfp4(self) -> bool:
        algorithms = {layer.get("quant_algo", "") for layer in self.quantized_layers.values()}
        return any(name.upper() in modelopt.algos_owned_by("modelopt_fp4") for name in algorithms)


class Compressed(_Serving, compressed_tensors.CompressedTensorsConfig):
    def has_nvfp4(self) -> bool:
        return any(self._is_nvfp4_format(s["weights"]) for s in self.target_scheme_map.values())


class DeepSeekV4(_Serving, get_quantization_config("deepseek_v4_fp8")):  # type: ignore[misc]
    """FP8 layers beside ModelOpt's experts."""


def config_for(config: dict[str, Any]) -> QuantizationConfig:
    method = config.get("quant_method")
    kinds = {
        ModelOpt: ModelOpt.override_quantization_method(config, None),
        ModelOptMixed: ModelOptMixed.override_quantization_method(config, None),
        Compressed: method == "compressed-tensors",
        DeepSeekV4: str(config.get("moe_quant_algo")).upper() == "NVFP4",
    }
    for kind, fits in kinds.items():
        if fits:
            return kind.from_config(config)
    algorithm = config.get("quantization", config).get("quant_algo")
    raise ValueError(
        f"{NAME} needs an NVFP4 checkpoint from ModelOpt or compressed-tensors, but this one has "
        f"quant_method {method!r} and quant_algo {algorithm!r}"
    )


def _ours(theirs: Any, layer: nn.Module, prefix: str) -> Any:
    """What replaces vLLM's method for a layer, or None if the layer is not NVFP4."""
    if isinstance(theirs, modelopt.ModelOptLinearMethod) and theirs.spec.weight == kNvfp4Static:
        _require_group(prefix, theirs.ctx.group_size)
        return NVFP4LinearMethod(MODELOPT, prefix, weight_only=theirs.spec.activation is None)
    if isinstance(theirs, modelopt.ModelOptNvFp4FusedMoE):
        _require_group(prefix, theirs.quant_config.group_size)
        return ModelOptNVFP4ExpertsMethod(MODELOPT, prefix, theirs)
    if isinstance(theirs, compressed_experts.CompressedTensorsW4A4Nvfp4MoEMethod):
        return NVFP4ExpertsMethod(COMPRESSED, prefix, theirs)
    if isinstance(getattr(layer, "scheme", None), schemes.CompressedTensorsW4A4Fp4):
        if type(theirs) is not compressed_tensors.CompressedTensorsLinearMethod:
            raise ValueError(f"{NAME} cannot serve {prefix}, whose input or output is rotated")
        return NVFP4LinearMethod(COMPRESSED, prefix, weight_only=vars(layer).pop("scheme").use_a16)
    return None


def _require_group(prefix: str, size: int) -> None:
    if size != GROUP:
        raise ValueError(f"{NAME} needs a group_size of {GROUP}, but {prefix} has {size}")
