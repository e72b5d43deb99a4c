"""What linear layers and experts share: vLLM loads their tensors, and we pack them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from . import model
from .settings import input_choice, require_servable

GROUP = 16  # Weights to a block scale.
_UNLOADED_CODES = 0x88  # Two negative zeros.


class Names(NamedTuple):
    """What a producer calls a projection's tensors."""

    codes: str
    scales: str
    factor: str
    input_factor: str


MODELOPT = Names("weight", "weight_scale", "weight_scale_2", "input_scale")
COMPRESSED = Names("weight_packed", "weight_scale", "weight_global_scale", "input_global_scale")


class Method(QuantizeMethodBase):
    def __init__(self, names: Names, prefix: str, weight_only: bool) -> None:
        self.names, self.prefix, self.weight_only = names, prefix, weight_only
        self.config = get_current_vllm_config()
        self.quantize_input = input_choice(self.config)
        self.is_processed = False
        require_servable(self.config)

    def pack(self, layer: nn.Module, owners: list[nn.Module]) -> nn.Module:
        """Moves the loaded tensors into a library layer. `owners` have `layer` as a child."""
        raise NotImplementedError

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        if self.is_processed:
            model.NoReload().validate_weight_reload()
        if not hasattr(layer, "packed"):
            model.pack(model.around(layer), Method, self.config.model_config.dtype)
        self.is_processed = True

    def mark_unloaded(self, layer: nn.Module, stem: str = "") -> None:
        """vLLM does not notice a tensor that a quantised checkpoint lacks, so `take` must."""
        for name, dummy in zip(self.names, (None, 1.0, 1.0, 1.0), strict=True):
            tensor = getattr(layer, stem + name)
            tensor.data.fill_(_UNLOADED_CODES if name == self.names.codes else torch.nan)
            tensor.dummy_weight_value = getattr(tensor, "dummy_weight_value", dummy)

    def take(self, layer: nn.Module, stem: str = "") -> dict[str, Tensor]:
        """Removes a projection's tensors from the layer. The library refuses any NaN."""
        tensors = {name: getattr(layer, stem + name).data for name in self.names}
        for name in self.names:
            delattr(layer, stem + name)
        if self.weight_only or tensors[self.names.input_factor].isnan().all():
            del tensors[self.names.input_factor]
        return tensors

    def require_loaded(self, codes: Tensor) -> None:
        """`codes` is one matrix of the checkpoint, or a stack of them."""
        least, most = codes.flatten(-2).aminmax(dim=-1)
        if ((least == _UNLOADED_CODES) & (most == _UNLOADED_CODES)).any():
            raise ValueError(f"the checkpoint lacks a {self.names.codes} of {self.prefix}")
