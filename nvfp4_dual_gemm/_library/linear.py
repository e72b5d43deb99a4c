"""One projection as an nn.Module."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from . import registry, rules, sharding
from .checkpoint.files import Checkpoint
from .checkpoint.tensors import Projection, parse_linear
from .packed import Device, PackedWeight, describe_input, first_operand, token_rows
from .rounding import round_linear

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class NVFP4Linear(PackedWeight):
    """x @ weight.T + bias with NVFP4 weights, for inference.

    Maps fp16 or bf16 (..., K) to (..., N) in the same dtype. Build one with `from_linear` or
    `from_checkpoint`, or construct an empty one to load. Its state_dict is a copy of its weights,
    in ModelOpt's layout. `dtype` is the bias's, and the other options are NVFP4SwiGLU's.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        *,
        quantize_input: bool = False,
        input_scale: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__((out_features, in_features), input_scale=input_scale, device=device)
        self.quantize_input = quantize_input
        self.mesh: DeviceMesh | None = None  # The ranks over which a shard's output is summed.
        if bias:
            self.bias = torch.zeros(out_features, dtype=dtype, device=device)

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        *,
        input_scale: float | Tensor | None = None,
        quantize_input: bool | None = None,
    ) -> NVFP4Linear:
        """Quantises a layer, as `NVFP4SwiGLU.from_linears` does two."""
        return cls._of(round_linear("linear", linear, input_scale), quantize_input in (None, True))

    @classmethod
    def from_checkpoint(
        cls, path: str | os.PathLike[str], prefix: str, *, quantize_input: bool | None = None
    ) -> NVFP4Linear:
        """Loads the layer at `prefix`, such as "model.layers.0.mlp.down_proj", onto the CPU.

        The arguments are as for `NVFP4SwiGLU.from_checkpoint`.
        """
        files = Checkpoint(path, prefix)
        projection = parse_linear(files.tensors(), files.prefix)
        if quantize_input is None:
            quantize_input = projection.input_factor is not None
        return cls._of(projection, quantize_input)

    @classmethod
    def _of(cls, projection: Projection, quantize_input: bool) -> NVFP4Linear:
        n, half_k = projection.codes.shape
        module = cls(2 * half_k, n, quantize_input=quantize_input, device="meta")
        module.hold(projection)
        return module

    def shard(self, mesh: DeviceMesh, by: str = "columns") -> NVFP4Linear:
        """A module for this rank's equal share, on the mesh's device.

        By "columns", each rank takes the whole input and returns its part of the output. By "rows",
        each takes its part of the input, and an all-reduce gives every rank the whole output.
        """
        sharding.require_whole(self.mesh)
        if by == "columns":
            part = sharding.share(mesh, "N", self.out_features, rules.N_MULTIPLE, by)
            module = self._of(sharding.some_outputs(self.projection(), part), self.quantize_input)
        elif by == "rows":
            part = sharding.share(mesh, "K", self.in_features, rules.K_MULTIPLE, by)
            module = self._of(sharding.some_inputs(self.projection(), part), self.quantize_input)
            module.mesh = mesh
        else:
            raise ValueError(f'by must be "columns" or "rows", but is {by!r}')
        return module.to(mesh.device_type)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        b, sfb, alpha, fixed = self.operands()
        rows, bias = token_rows(x, b), self.bias
        if bias is not None and bias.dtype != rows.dtype:
            bias = bias.to(rows.dtype)
        a, sfa, row_factors = first_operand(rows, self.quantize_input, fixed)
        y = registry.gemm(a, b, sfa, sfb, alpha, 1.0, row_factors, bias, rows.dtype)
        y = sharding.summed(y, self.mesh)
        return y if x.dim() == 2 else y.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {describe_input(self, self.quantize_input)}"
