"""The gate and up half of an MLP as an nn.Module. Pickles name this file."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from . import registry, rules, sharding
from .checkpoint.files import Checkpoint
from .checkpoint.tensors import Projection, gate_up_stems, parse_gate_up
from .layout import GROUP, unblock
from .packed import Device, PackedGroup, PackedWeight, describe_input, first_operand, token_rows
from .rounding import round_linear

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class NVFP4SwiGLU(PackedGroup):
    """activation(gate(x)) * up(x) with NVFP4 weights, in one kernel, for inference.

    Maps fp16 or bf16 (..., K) to (..., N) in the same dtype. Build one with `from_linears` or
    `from_checkpoint`, or construct an empty one to load. Its state_dict is a copy of its weights,
    in the ModelOpt layout of gate_proj and up_proj.

    Args:
        quantize_input: whether x is rounded to NVFP4 first, or stays 16-bit.
        input_scale: whether the state starts with a fixed factor for that rounding.
        activation, limit: as for `dual_gemm`.
    """

    PROJECTIONS = ("gate_proj", "up_proj")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        quantize_input: bool = False,
        input_scale: bool = False,
        activation: str = "silu",
        limit: float | None = None,
        device: Device = None,
    ) -> None:
        super().__init__(activation, limit)
        self.in_features, self.out_features = in_features, out_features
        self.quantize_input = quantize_input
        shape = out_features, in_features
        self.gate_proj = PackedWeight(shape, input_scale=input_scale, device=device)
        self.up_proj = PackedWeight(shape, input_scale=input_scale, device=device)

    @classmethod
    def from_linears(
        cls,
        gate: nn.Linear,
        up: nn.Linear,
        *,
        input_scale: float | Tensor | None = None,
        quantize_input: bool | None = None,
        activation: str = "silu",
        limit: float | None = None,
    ) -> NVFP4SwiGLU:
        """Quantises two layers without bias, rounding to nearest, on the device they are on.

        The input is quantised too, unless `quantize_input` is False. `input_scale` is its global
        scale: the largest magnitude in calibration, over 6 * 448. With None, each token has one.
        """
        if (gate.weight.shape, gate.weight.device) != (up.weight.shape, up.weight.device):
            raise ValueError(
                f"up must have gate's shape and device, {tuple(gate.weight.shape)} on "
                f"{gate.weight.device}, but has {tuple(up.weight.shape)} on {up.weight.device}"
            )
        for name, linear in (("gate", gate), ("up", up)):
            if linear.bias is not None:
                raise ValueError(f"{name} has a bias, which NVFP4SwiGLU does not support")
        projections = round_linear("gate", gate, input_scale), round_linear("up", up, input_scale)
        return cls._of(projections, quantize_input in (None, True), activation, limit)

    @classmethod
    def from_checkpoint(
        cls,
        path: str | os.PathLike[str],
        prefix: str,
        *,
        quantize_input: bool | None = None,
        activation: str | None = None,
        limit: float | None = None,
    ) -> NVFP4SwiGLU:
        """Loads the layer at `prefix`, such as "model.layers.0.mlp", onto the CPU.

        `path` is a safetensors file, the index of a sharded checkpoint, or a folder with either,
        in ModelOpt's or compressed-tensors' NVFP4 layout. By default the input is quantised if the
        checkpoint has a factor for it, and the gate is the one in config.json.
        """
        files = Checkpoint(path, prefix)
        projections = parse_gate_up(files.tensors(*gate_up_stems(files.prefix)), files.prefix)
        if quantize_input is None:
            quantize_input = projections[0].input_factor is not None
        gate = files.config.gate(files.prefix, activation, limit)
        return cls._of(projections, quantize_input, *gate)

    @classmethod
    def _of(
        cls,
        projections: Sequence[Projection],
        quantize_input: bool,
        activation: str,
        limit: float | None,
    ) -> NVFP4SwiGLU:
        n, half_k = projections[0].codes.shape
        options: dict[str, Any] = {"activation": activation, "limit": limit, "device": "meta"}
        return cls(2 * half_k, n, quantize_input=quantize_input, **options).hold(projections)

    def shard(self, mesh: DeviceMesh) -> NVFP4SwiGLU:
        """A module for this rank's equal share of the output columns, on the mesh's device.

        As in a column-parallel layer, each rank takes the whole input and nothing is communicated.
        """
        part = sharding.share(mesh, "N", self.out_features, rules.N_MULTIPLE, "columns")
        projections = [sharding.some_outputs(w.projection(), part) for w in self.packed()]
        module = self._of(projections, self.quantize_input, self.activation, self.limit)
        return module.to(mesh.device_type)

    def forward(self, x: Tensor) -> Tensor:
        b1, sfb1, alpha1, fixed1 = self.gate_proj()
        b2, sfb2, alpha2, fixed2 = self.up_proj()
        rows = token_rows(x, b1)
        # The input is quantised once for both. Should their factors differ, the larger clips less.
        a, sfa, row_factors = first_operand(rows, self.quantize_input, fixed1, fixed2)
        operands = a, b1, b2, sfa, sfb1, sfb2, alpha1, alpha2, 1.0, 1.0, row_factors
        y = registry.gated_gemm(*operands, self.activation, self.limit, rows.dtype)
        return y if x.dim() == 2 else y.view(*x.shape[:-1], self.out_features)

    def stems(self, prefix: str) -> tuple[str, ...]:
        return gate_up_stems(prefix)

    def parse(self, tensors: Mapping[str, Tensor], prefix: str) -> list[Projection]:
        return parse_gate_up(tensors, prefix)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return (
            f"{sizes}, {describe_input(self.gate_proj, self.quantize_input)}{self.describe_gate()}"
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_gate_codes" in self._buffers:
            self._migrate_from_0_1()

    def _migrate_from_0_1(self) -> None:
        """That version kept both projections in buffers of its own, and always quantised x."""
        old = dict(self.named_buffers(recurse=False))
        for name in ("_alpha1", "_alpha2", "_input_factor", *old):
            self._buffers.pop(name, None)
            self._non_persistent_buffers_set.discard(name)
        self.quantize_input, self.activation, self.limit = True, "silu", None
        n, k = self.out_features, self.in_features
        for name, factor in zip(("gate", "up"), old["_weight_factors"], strict=True):
            scales = unblock(old[f"_{name}_scales"], n, k // GROUP)
            weight = PackedWeight((n, k), device="meta").train(self.training)
            weight.hold(Projection(old[f"_{name}_codes"], scales, factor, old.get("_input_factor")))
            self.add_module(f"{name}_proj", weight)
