"""A layer of experts as an nn.Module."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from . import registry, rules, sharding
from .checkpoint.files import Checkpoint
from .checkpoint.tensors import Projection, parse_experts
from .packed import Device, PackedGroup, PackedWeight, token_rows
from .rounding import round_weights

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class NVFP4Experts(PackedGroup):
    """The routed MLPs of a mixture of experts, with NVFP4 weights and 16-bit activations.

    Each expert maps K = `hidden_size` through N = `intermediate_size` and back. Both are multiples
    of 64. Build one with `from_weights` or `from_checkpoint`, or construct an empty one to load.
    Its state_dict is a copy of its weights: ModelOpt's tensors, stacked by expert.
    """

    PROJECTIONS = ("gate_proj", "up_proj", "down_proj")

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: str = "silu",
        limit: float | None = None,
        device: Device = None,
    ) -> None:
        super().__init__(activation, limit)
        e, k, n = num_experts, hidden_size, intermediate_size
        if min(e, k, n) <= 0 or k % rules.K_MULTIPLE or n % rules.K_MULTIPLE:
            raise ValueError(
                f"experts must have E positive, and K and N positive multiples of "
                f"{rules.K_MULTIPLE}, but have E = {e}, K = {k} and N = {n}"
            )
        self.num_experts, self.hidden_size, self.intermediate_size = e, k, n
        self.first_expert = 0  # The id of a shard's first expert.
        self.mesh: DeviceMesh | None = None  # The ranks over which a shard's output is summed.
        self.gate_proj = PackedWeight((e, n, k), device=device)
        self.up_proj = PackedWeight((e, n, k), device=device)
        self.down_proj = PackedWeight((e, k, n), device=device)

    @classmethod
    def from_weights(
        cls,
        gate: Tensor,
        up: Tensor,
        down: Tensor,
        *,
        activation: str = "silu",
        limit: float | None = None,
    ) -> NVFP4Experts:
        """Quantises gate and up (E, N, K) and down (E, K, N), rounding to nearest."""
        if gate.dim() != 3 or up.shape != gate.shape or down.shape != gate.mT.shape:
            shapes = ", ".join(str(tuple(t.shape)) for t in (gate, up, down))
            raise ValueError(f"gate and up must be (E, N, K) and down (E, K, N), but are {shapes}")
        weights = {"gate": gate, "up": up, "down": down}
        return cls._of([round_weights(*named) for named in weights.items()], activation, limit)

    @classmethod
    def from_checkpoint(
        cls,
        path: str | os.PathLike[str],
        prefix: str,
        *,
        quantize_input: bool | None = None,
        activation: str | None = None,
        limit: float | None = None,
    ) -> NVFP4Experts:
        """Loads the experts at `prefix`, such as "model.layers.0.mlp.experts", onto the CPU.

        They may be stored apart, as {prefix}.0.gate_proj and so on, or stacked. The arguments are
        as for `NVFP4SwiGLU.from_checkpoint`, except that the input is never quantised.
        """
        if quantize_input:
            raise ValueError("quantize_input must be None or False: experts keep a 16-bit input")
        files = Checkpoint(path, prefix)
        projections = parse_experts(files.tensors(), files.prefix)
        files.config.require_expert_count(files.prefix, len(projections[0].codes))
        return cls._of(projections, *files.config.gate(files.prefix, activation, limit))

    @classmethod
    def _of(
        cls, projections: Sequence[Projection], activation: str, limit: float | None
    ) -> NVFP4Experts:
        count, n, half_k = projections[0].codes.shape
        module = cls(count, 2 * half_k, n, activation=activation, limit=limit, device="meta")
        return module.hold(projections)

    def shard(self, mesh: DeviceMesh) -> NVFP4Experts:
        """A module for this rank's equal share of the experts, on the mesh's device.

        Every rank passes the same tokens and choices, and an all-reduce gives each the whole sum.
        """
        sharding.require_whole(self.mesh)
        part = sharding.share(mesh, "E", self.num_experts, 1, "experts")
        projections = [sharding.some_experts(w.projection(), part) for w in self.packed()]
        module = self._of(projections, self.activation, self.limit)
        module.first_expert, module.mesh = part.start, mesh
        return module.to(mesh.device_type)

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """For each token, the sum of its experts' outputs, each times its weight.

        Args:
            x: (T, K) in fp16 or bf16, as the result is.
            expert_ids: (T, top) in int64 or int32. An id out of range adds nothing.
            weights: (T, top) in fp32, fp16 or bf16.
        """
        gate, up, down = self.gate_proj()[:3], self.up_proj()[:3], self.down_proj()[:3]
        rules.require_rank("x", x, 2, "(T, K)")
        operands = token_rows(x, gate[0]), expert_ids, weights, *gate, *up, *down
        y = registry.experts(*operands, self.first_expert, self.activation, self.limit)
        return sharding.summed(y, self.mesh)

    def stems(self, prefix: str) -> tuple[str, ...]:
        return (prefix,)

    def parse(self, tensors: Mapping[str, Tensor], prefix: str) -> list[Projection]:
        return parse_experts(tensors, prefix)

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}{self.describe_gate()}"
        )
