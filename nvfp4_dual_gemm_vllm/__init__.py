"""Gives vLLM the flag `--quantization nvfp4_dual_gemm`. See docs/serving.md.

Every vLLM process imports this file, so it only registers the flag. The rest of this package, and
the library, are imported once someone passes it.

    configs   reads a checkpoint's config as vLLM does, and picks out the NVFP4 layers
    linear    loads and runs a linear layer
    experts   loads and runs a layer of experts
    method    what those two share
    model     packs a whole model, and loads its kernels
    gates     proves that a gate can be fused
    handover  carries a gate's output to the down projection in NVFP4
    settings  reads our one setting, and refuses those of vLLM that we cannot serve
"""

from typing import Any

import vllm
from vllm.model_executor.layers.quantization import (
    QuantizationConfig,
    register_quantization_config,
)

NAME = "nvfp4_dual_gemm"
VLLM_RELEASE = "0.36"


class Flag(QuantizationConfig):
    """What vLLM asks of a name before it has a config. `from_config` returns another class."""

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        if user_quant != NAME:
            return None
        if not vllm.__version__.startswith(f"{VLLM_RELEASE}."):
            raise ValueError(
                f"{NAME} is written for the internals of vLLM {VLLM_RELEASE}, "
                f"but this is vLLM {vllm.__version__}"
            )
        return NAME

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
        from .configs import config_for

        return config_for(config)

    @staticmethod
    def get_config_filenames() -> list[str]:
        """vLLM asks only when it has found no config in the checkpoint."""
        raise ValueError(f"{NAME} needs an NVFP4 checkpoint, but this one is not quantised")


def register() -> None:
    register_quantization_config(NAME)(Flag)
