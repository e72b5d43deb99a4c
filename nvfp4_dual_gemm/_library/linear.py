"""One projection as an nn.Module."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import options, registry, rules, sharding
from .checkpoint.files import Checkpoint
from .checkpoint.merged import parse_merged
from .checkpoint.tensors import Projection
from .handover import RoundedInput, is_unwatched
from .inputs import as_output, first_operand, token_rows
from .layer import Layer
from .layout import GROUP
from .options import FP8, InputChoice
from .packed import Device, PackedWeight
from .rounding import round_linear

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class NVFP4Linear(Layer, PackedWeight):
    """x @ weight.T + bias with NVFP4 weights, for inference.

    Maps fp16 or bf16 (..., K) to (..., N) in the same dtype. K is a multiple of 16. Build one with
    `from_linear`, `from_checkpoint` or `from_tensors`, or construct an empty one to load. Its
    state_dict is a copy of its weights, in ModelOpt's layout, and of its options.

    Args:
        quantize_input, input_scale: as for NVFP4SwiGLU.
        merged: whether the state has a weight factor for each output, as that of several parts has.
        dtype: the bias's.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        *,
        quantize_input: InputChoice = None,
        input_scale: bool = False,
        merged: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        shape = out_features, in_features
        super().__init__(shape, input_scale=input_scale, merged=merged, device=device)
        self.quantize_input = quantize_input
        if bias:
            self.bias = torch.zeros(out_features, dtype=dtype, device=device)

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        *,
        input_scale: float | Tensor | None = None,
        quantize_input: InputChoice = None,
    ) -> NVFP4Linear:
        """Quantises a layer, as `NVFP4SwiGLU.from_linears` does two."""
        module = cls.of(round_linear("linear", linear, input_scale), quantize_input)
        return module._calibrated(input_scale is not None)

    @classmethod
    def from_checkpoint(
        cls, path: str | os.PathLike[str], prefix: str, *, quantize_input: InputChoice = None
    ) -> NVFP4Linear:
        """Loads the layer at `prefix`, such as "model.layers.0.mlp.down_proj", onto the CPU.

        The arguments are as for `NVFP4SwiGLU.from_checkpoint`.
        """
        files = Checkpoint(path, prefix)
        tensors = files.tensors()
        projection = parse_merged(options.without(tensors, files.prefix), files.prefix)
        choice = files.config.input_choice(files.prefix, quantize_input)
        return cls.of(projection, choice)._heeding(tensors, files.prefix)

    @classmethod
    def from_tensors(
        cls,
        tensors: Mapping[str, Tensor],
        prefix: str = "",
        *,
        parts: Sequence[int] | None = None,
        quantize_input: InputChoice = None,
    ) -> NVFP4Linear:
        """A layer around tensors that have a checkpoint's names, as `NVFP4SwiGLU.from_tensors`.

        `parts` has the N of each layer that was merged into this one, such as q, k and v. The
        factors may then have a value for each. The largest input factor serves them all.
        """
        prefix = options.dotted(prefix)
        projection = parse_merged(options.without(tensors, prefix), prefix, parts)
        return cls.of(projection, quantize_input, copy_codes=False)._heeding(tensors, prefix)

    @classmethod
    def of(
        cls, projection: Projection, quantize_input: InputChoice, *, copy_codes: bool = True
    ) -> NVFP4Linear:
        n, half_k = projection.codes.shape
        module = cls(2 * half_k, n, quantize_input=quantize_input, device="meta")
        module.hold(projection, copy_codes=copy_codes)
        return module

    def shard(self, mesh: DeviceMesh, by: str = "columns") -> NVFP4Linear:
        """A module for this rank's equal share, on the mesh's device.

        By "columns", each rank takes the whole input and returns its part of the output. By "rows",
        each takes its part of the input, and an all-reduce gives every rank the whole output.
        """
        sharding.require_whole(self.mesh)
        if by == "columns":
            part = sharding.share(mesh, "N", self.out_features, 1, by)
            module = self.of(sharding.some_outputs(self.projection(), part), self.requested_input)
        elif by == "rows":
            part = sharding.share(mesh, "K", self.in_features, GROUP, by)
            module = self.of(sharding.some_inputs(self.projection(), part), self.requested_input)
            module.mesh = mesh
        else:
            raise ValueError(f'by must be "columns" or "rows", but is {by!r}')
        return module.to(mesh.device_type)

    def forward(self, x: Tensor | RoundedInput, bias: Tensor | None = None) -> Tensor:  # type: ignore[override]
        """`bias` is (N,), and is added in this call only, beside the layer's own."""
        b, sfb, alpha, fixed = self.operands()
        n, added = self.out_features, self.held()["bias"]
        rounds = self.requested_input
        rounds = self.gains_by_rounding if rounds is None else rounds
        if isinstance(x, RoundedInput):
            a, sfa, row_factors, dtype = x.operand_for(self.in_features, rounds)
        else:
            rows = token_rows(x, self.in_features, b)
            (a, sfa, row_factors), dtype = first_operand(rows, rounds is True, fixed), rows.dtype
        if bias is not None:
            rules.require_shape("bias", bias, "(N)", n)
            if self.mesh is None:
                added = bias if added is None else added.float() + bias
        if added is not None and added.dtype != dtype:
            added = added.to(dtype)
        if padding := -n % rules.N_MULTIPLE:
            added = None if added is None else functional.pad(added, (0, padding))
            alpha = functional.pad(alpha, (0, padding)) if alpha.numel() > 1 else alpha

        product = registry.fp8_gemm if rounds == FP8 else registry.gemm
        y = product(a, b, sfa, sfb, alpha, 1.0, row_factors, added, dtype)
        y = as_output(y, n, x.shape)
        if self.mesh is None:
            return y
        y = sharding.summed(y, self.mesh)
        return y if bias is None else y + bias.to(y.dtype)

    def handover_factor(self, width: int, device: torch.device) -> Tensor | None:
        """The factor under which a gate may round this layer's input for it, if one may."""
        fixed = self.held()["input_scale"]
        takes = self.gains_by_rounding and self.requested_input in (None, True)
        fits = width == self.in_features and width % rules.K_MULTIPLE == 0  # It pads any other.
        is_plain = type(self).forward is NVFP4Linear.forward and is_unwatched(self)
        is_here = fixed is not None and fixed.device == device
        return fixed if takes and fits and is_plain and is_here else None

    def packed(self) -> list[PackedWeight]:
        return [self]

    def hold(self, projection: Projection, *, copy_codes: bool = True) -> None:
        super().hold(projection, copy_codes=copy_codes)
        self._await_loader()

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {self.describe_input()}"

    def _load(self, tensors: Mapping[str, Tensor], prefix: str, assign: bool) -> None:
        stored = self._fitting_options(tensors, prefix)
        super()._load(options.without(tensors, prefix), prefix, assign)
        self._adopt(stored)
