"""Our one setting, and those of vLLM that we cannot serve."""

from typing import Any

from vllm.config import VllmConfig

from . import NAME

QUANTIZE_INPUT = "nvfp4_quantize_input"

# These bring another engine's tensors, as it held them after loading.
_PROCESSED_FORMATS = (
    "ipc_cache",
    "model_share",
    "modelexpress",
    "runai_streamer_sharded",
    "sharded_state",
    "tensorizer",
)


def input_choice(config: VllmConfig) -> Any:
    """The layers' `quantize_input`. It is in vLLM's config, as that keys the compiler's cache."""
    additional = config.additional_config
    return additional.get(QUANTIZE_INPUT) if isinstance(additional, dict) else None


def require_servable(config: VllmConfig) -> None:
    offload, load_format = config.offload_config, config.load_config.load_format
    refusals = {
        "--cpu-offload-gb or --offload-group-size: the kernels' weights stay on the GPU": (
            offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size
        ),
        "--weight-transfer-config: weights are packed once, at start-up": (
            config.weight_transfer_config
        ),
        f"--load-format {load_format}: weights are packed from a checkpoint's own tensors": (
            load_format in _PROCESSED_FORMATS
        ),
        "--quantization-config: layers are served as the checkpoint has them": (
            config.model_config.quantization_config
        ),
    }
    for cause, is_set in refusals.items():
        if is_set:
            raise ValueError(f"{NAME} does not work with {cause}")
