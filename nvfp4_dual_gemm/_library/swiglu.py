"""The gate and up half of an MLP as an nn.Module."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from . import options, registry, sharding
from .checkpoint.files import Checkpoint
from .checkpoint.gates import read_gate
from .checkpoint.tensors import Projection, gate_up_stems, parse_gate_up, require_plain_mlp
from .gated import GatedLayer, stated_gate
from .handover import RoundedInput
from .inputs import as_output, first_operand, token_rows
from .linear import NVFP4Linear
from .options import FP8, InputChoice
from .packed import Device, PackedWeight
from .rounding import HARMLESS_SPREAD, round_linears

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class NVFP4SwiGLU(GatedLayer):
    """activation(gate(x)) * up(x) in one kernel, with NVFP4 weights, for inference.

    Maps fp16 or bf16 (..., K) to (..., N) in the same dtype. K is a multiple of 16. Build one with
    `from_linears`, `from_checkpoint` or `from_tensors`, or construct an empty one to load. Its
    state_dict is a copy of its weights, in the ModelOpt layout of gate_proj and up_proj, and of its
    options.

    Args:
        quantize_input: whether x is rounded to NVFP4 first, or stays 16-bit. With None it is
            rounded only on Blackwell GPUs, and only if the state has a fixed factor for that.
            "fp8" lets a call with many tokens run on Hopper's FP8 tensor cores.
        input_scale: whether the state starts with such a factor.
        activation, limit: as for `dual_gemm`.
    """

    PROJECTIONS = ("gate_proj", "up_proj")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        quantize_input: InputChoice = None,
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
        self._await_loader()

    @classmethod
    def from_linears(
        cls,
        gate: nn.Linear,
        up: nn.Linear,
        *,
        input_scale: float | Tensor | None = None,
        quantize_input: InputChoice = None,
        activation: str = "silu",
        limit: float | None = None,
    ) -> NVFP4SwiGLU:
        """Quantises two layers without bias, rounding to nearest, on the device they are on.

        `input_scale` is a fixed factor for rounding the input: the largest magnitude in
        calibration, over 6 * 448. Passing one turns that rounding on, unless `quantize_input` is
        False. Without one, a rounded input has a factor for each token.
        """
        if (gate.weight.shape, gate.weight.device) != (up.weight.shape, up.weight.device):
            raise ValueError(
                f"up must have gate's shape and device, {tuple(gate.weight.shape)} on "
                f"{gate.weight.device}, but has {tuple(up.weight.shape)} on {up.weight.device}"
            )
        for name, linear in (("gate", gate), ("up", up)):
            if linear.bias is not None:
                raise ValueError(f"{name} has a bias, which NVFP4SwiGLU does not support")
        projections = round_linears({"gate": gate, "up": up}, input_scale, HARMLESS_SPREAD)
        module = cls.of(projections, quantize_input, activation, limit)
        return module._calibrated(input_scale is not None)

    @classmethod
    def from_checkpoint(
        cls,
        path: str | os.PathLike[str],
        prefix: str,
        *,
        quantize_input: InputChoice = None,
        activation: str | None = None,
        limit: float | None = None,
    ) -> NVFP4SwiGLU:
        """Loads the layer at `prefix`, such as "model.layers.0.mlp", onto the CPU.

        `path` is a safetensors file, the index of a sharded checkpoint, or a folder with either,
        in ModelOpt's or compressed-tensors' NVFP4 layout. By default the gate is the one that a
        saved state_dict names, or else the one in config.json.
        """
        files = Checkpoint(path, prefix)
        prefix = files.prefix
        tensors = files.tensors(*gate_up_stems(prefix))
        weights = options.without(tensors, prefix)
        projections = parse_gate_up(weights, prefix)
        if options.read(tensors, prefix) is None:
            require_plain_mlp(weights, prefix)
            activation, limit = read_gate(files.config, prefix, activation, limit, experts=False)
        gate = stated_gate(tensors, prefix, activation, limit)
        choice = files.config.input_choice(gate_up_stems(prefix), quantize_input)
        return cls.of(projections, choice, *gate)._heeding(tensors, prefix)

    @classmethod
    def from_tensors(
        cls,
        tensors: Mapping[str, Tensor],
        prefix: str = "",
        *,
        quantize_input: InputChoice = None,
        activation: str | None = None,
        limit: float | None = None,
    ) -> NVFP4SwiGLU:
        """A layer around tensors that have a checkpoint's names, on the device they are on.

        It shares the codes' memory, unless they need padding or their rows lie apart.
        `activation` must be given, unless the tensors are a layer's state_dict.
        """
        prefix = options.dotted(prefix)
        gate = stated_gate(tensors, prefix, activation, limit)
        weights = options.without(tensors, prefix)
        require_plain_mlp(weights, prefix)
        module = cls.of(parse_gate_up(weights, prefix), quantize_input, *gate, copy_codes=False)
        return module._heeding(tensors, prefix)

    @classmethod
    def of(
        cls,
        projections: Sequence[Projection],
        quantize_input: InputChoice,
        activation: str,
        limit: float | None,
        *,
        copy_codes: bool = True,
    ) -> NVFP4SwiGLU:
        n, half_k = projections[0].codes.shape
        gate: dict[str, Any] = {"activation": activation, "limit": limit}
        module = cls(2 * half_k, n, quantize_input=quantize_input, device="meta", **gate)
        return module.hold(projections, copy_codes=copy_codes)

    def shard(self, mesh: DeviceMesh) -> NVFP4SwiGLU:
        """A module for this rank's equal share of the output columns, on the mesh's device.

        As in a column-parallel layer, each rank takes the whole input and nothing is communicated.
        """
        part = sharding.share(mesh, "N", self.out_features, 1, "columns")
        projections = [sharding.some_outputs(w.projection(), part) for w in self.packed()]
        module = self.of(projections, self.requested_input, self.activation, self.limit)
        return module.to(mesh.device_type)

    def forward(self, x: Tensor, into: nn.Module | None = None) -> Any:
        """`into` is the layer that takes the result, as in `down(swiglu(x, into=down))`.

        If both round their inputs, and that layer has a fixed factor, the result may be in NVFP4
        already and fit for nothing else. That saves a launch, and the layer's output is the same.
        """
        children: Any = self._modules
        gate, up = children["gate_proj"], children["up_proj"]
        b1, sfb1, alpha1, fixed1 = gate.fetch()
        b2, sfb2, alpha2, fixed2 = up.fetch()
        rows = token_rows(x, self.in_features, b1)

        # The input is rounded once for both. Should their factors differ, the larger clips less.
        rounds = self.requested_input
        rounds = gate.gains_by_rounding if rounds is None else rounds
        a, sfa, row_factors = first_operand(rows, rounds is True, fixed1, fixed2)
        operands = a, b1, b2, sfa, sfb1, sfb2, alpha1, alpha2, 1.0, 1.0, row_factors
        if rounds is True and isinstance(into, NVFP4Linear):
            factor = into.handover_factor(self.out_features, b1.device)
            if factor is not None:
                rest = self.activation, self.limit, rows.dtype, factor
                codes, scales, factors = registry.quantized_gated_gemm(*operands, *rest)
                shape = *x.shape[:-1], self.out_features
                return RoundedInput(codes, scales, factors, rows.dtype, shape)
        product = registry.fp8_gated_gemm if rounds == FP8 else registry.gated_gemm
        y = product(*operands, self.activation, self.limit, rows.dtype)
        return as_output(y, self.out_features, x.shape)

    def stems(self, prefix: str) -> tuple[str, ...]:
        return gate_up_stems(prefix)

    def parse(self, tensors: Mapping[str, Tensor], prefix: str) -> list[Projection]:
        return parse_gate_up(tensors, prefix)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, {self.describe_input()}{self.describe_gate()}"
