"""Linear layers, merged or not, and the output head."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.parameter import ModelWeightParameter, PerTensorScaleParameter

from nvfp4_dual_gemm import NVFP4Linear, NVFP4SwiGLU

from .gates import sole_reader, take_gate
from .handover import HandedOver, gated
from .method import GROUP, Method


@register_weight_loader_v2_supported_method
class NVFP4LinearMethod(Method, LinearMethodBase):
    down: nn.Module | None = None  # If this layer has a gate, one of ours that alone reads that.

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        *_: Any,
        weight_loader: Callable[..., None],
        **__: Any,
    ) -> None:
        share = layer.input_size_per_partition = input_size_per_partition
        self.parts = layer.logical_widths = output_partition_sizes
        # A rank's share of K may start or end inside a group. The rank then holds the whole group,
        # and its input gets zeros where its neighbour's would be.
        start = 0 if share == input_size else layer.tp_rank * share
        self.margins = start % GROUP, -(start + share) % GROUP
        first, k = start - self.margins[0], share + sum(self.margins)

        for name, weights_each, dtype in (
            (self.names.codes, 2, torch.uint8),
            (self.names.scales, GROUP, torch.float8_e4m3fn),
        ):
            data = torch.empty(sum(self.parts), k // weights_each, dtype=dtype)
            loader = _columns_from(first // weights_each) if share % GROUP else weight_loader
            matrix = ModelWeightParameter(
                data=data, input_dim=1, output_dim=0, weight_loader=loader
            )
            layer.register_parameter(name, matrix)
        for name in (self.names.factor, self.names.input_factor):
            data = torch.empty(len(self.parts), dtype=torch.float32)
            factors = PerTensorScaleParameter(data=data, weight_loader=weight_loader)
            layer.register_parameter(name, factors)
        self.mark_unloaded(layer)

    def pack(self, layer: nn.Module, owners: list[nn.Module]) -> nn.Module:
        tensors = self.take(layer)
        for codes in tensors[self.names.codes].split(self.parts):
            self.require_loaded(codes)

        # LoRA adds to gate and up, before the gate.
        may_fuse = len(owners) == 1 and self.config.lora_config is None
        if may_fuse and (gate := take_gate(owners[0], layer)):
            reader = sole_reader(owners[0], layer)
            if isinstance(getattr(reader, "quant_method", None), NVFP4LinearMethod):
                self.down = reader
            mlp = self.prefix.rpartition(".")[0]
            tensors = {f"{mlp}.gate_up_proj.{name}": t for name, t in tensors.items()}
            return NVFP4SwiGLU.from_tensors(
                tensors, mlp, **gate._asdict(), quantize_input=self.quantize_input
            )
        tensors = {f"{self.prefix}.{name}": t for name, t in tensors.items()}
        return NVFP4Linear.from_tensors(
            tensors, self.prefix, parts=self.parts, quantize_input=self.quantize_input
        )

    def apply(self, layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
        if self.down is not None:
            return gated(layer, self.down, x)
        if isinstance(x, HandedOver):
            x = x.rounded
        elif any(self.margins):
            x = nn.functional.pad(x, self.margins)
        return layer.packed(x) if bias is None else layer.packed(x, bias)


def _columns_from(first: int) -> Callable[[Tensor, Tensor], None]:
    def load(parameter: Tensor, whole: Tensor) -> None:
        parameter.data.copy_(whole.narrow(1, first, parameter.shape[1]))

    return load
