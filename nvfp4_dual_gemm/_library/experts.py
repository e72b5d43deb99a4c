"""A layer of experts as an nn.Module."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import options, registry, rules, sharding
from .checkpoint.files import Checkpoint
from .checkpoint.gates import read_gate
from .checkpoint.tensors import Projection, parse_experts
from .gated import GatedLayer, stated_gate
from .inputs import as_output, token_rows
from .layout import GROUP
from .options import FP8, InputChoice
from .packed import Device, Operands, PackedWeight
from .rounding import HARMLESS_SPREAD, round_together, round_weights

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

UNGATED = "relu2"


class NVFP4Experts(GatedLayer):
    """The routed MLPs of a mixture of experts, with NVFP4 weights, for inference.

    Each expert maps K = `hidden_size` through N = `intermediate_size` and back. Both are multiples
    of 16. With `activation="relu2"` it has no gate, and computes down(relu(up(x)) ** 2).

    Build one with `from_weights`, `from_checkpoint` or `from_tensors`, or construct an empty one to
    load. Its state_dict is a copy of its options and of its weights: ModelOpt's tensors, stacked by
    expert.

    Args:
        quantize_input, input_scale: as for NVFP4SwiGLU. The input of each product is rounded under
            that expert's factor for it, or under one for each token if the expert has none.
    """

    PROJECTIONS: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")

    # For a rank's share: the id of its first expert, and how many there are over all ranks.
    first_expert = 0
    all_experts: int | None = None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        quantize_input: InputChoice = None,
        input_scale: bool = False,
        activation: str = "silu",
        limit: float | None = None,
        device: Device = None,
    ) -> None:
        super().__init__(activation, limit)
        e, k, n = num_experts, hidden_size, intermediate_size
        if min(e, k, n) <= 0 or k % GROUP or n % GROUP:
            raise ValueError(
                f"experts must have E positive, and K and N positive multiples of {GROUP}, "
                f"but have E = {e}, K = {k} and N = {n}"
            )
        self.num_experts, self.hidden_size, self.intermediate_size = e, k, n
        self.quantize_input = quantize_input

        def weight(*shape: int) -> PackedWeight:
            return PackedWeight(shape, input_scale=input_scale, device=device)

        self.register_module("gate_proj", None if activation == UNGATED else weight(e, n, k))
        self.up_proj, self.down_proj = weight(e, n, k), weight(e, k, n)
        if activation == UNGATED:
            self.PROJECTIONS = self.PROJECTIONS[1:]
        self._await_loader()

    @classmethod
    def from_weights(
        cls,
        gate: Tensor | None,
        up: Tensor,
        down: Tensor,
        *,
        quantize_input: InputChoice = None,
        activation: str = "silu",
        limit: float | None = None,
    ) -> NVFP4Experts:
        """Quantises gate and up (E, N, K) and down (E, K, N), rounding to nearest."""
        if (gate is None) != (activation == UNGATED):
            raise ValueError(
                f"gate must be None with activation {UNGATED}, and only then, "
                f"but is {'None' if gate is None else 'a tensor'} with {activation}"
            )
        firsts = {"up": up} if gate is None else {"gate": gate, "up": up}
        if down.dim() != 3 or any(t.shape != down.mT.shape for t in firsts.values()):
            shapes = ", ".join(str(tuple(t.shape)) for t in (*firsts.values(), down))
            raise ValueError(f"gate and up must be (E, N, K) and down (E, K, N), but are {shapes}")
        projections = *round_together(firsts, HARMLESS_SPREAD), round_weights("down", down)
        return cls.of(projections, quantize_input, activation, limit, copy_codes=False)

    @classmethod
    def from_checkpoint(
        cls,
        path: str | os.PathLike[str],
        prefix: str,
        *,
        quantize_input: InputChoice = None,
        activation: str | None = None,
        limit: float | None = None,
    ) -> NVFP4Experts:
        """Loads the experts at `prefix`, such as "model.layers.0.mlp.experts", onto the CPU.

        They may be stored apart, as {prefix}.0.gate_proj and so on, or stacked. The arguments are
        as for `NVFP4SwiGLU.from_checkpoint`.
        """
        files = Checkpoint(path, prefix)
        prefix, tensors = files.prefix, files.tensors()
        if options.read(tensors, prefix) is None:
            activation, limit = read_gate(files.config, prefix, activation, limit, experts=True)
        gate = stated_gate(tensors, prefix, activation, limit)
        projections = _parse(tensors, prefix, gate[0])
        files.config.require_expert_count(prefix, len(projections[0].codes))
        choice = files.config.input_choice(prefix, quantize_input)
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
        first_expert: int = 0,
        all_experts: int | None = None,
    ) -> NVFP4Experts:
        """A layer around tensors that have a checkpoint's names, as `NVFP4SwiGLU.from_tensors`.

        If they are one rank's share of `all_experts`, their ids start at `first_expert`. The layer
        then gives that share's part of the sum, and the caller adds the ranks' parts.
        """
        prefix = options.dotted(prefix)
        gate = stated_gate(tensors, prefix, activation, limit)
        projections = _parse(tensors, prefix, gate[0])
        module = cls.of(projections, quantize_input, *gate, copy_codes=False)._heeding(
            tensors, prefix
        )
        end = first_expert + module.num_experts
        if first_expert < 0 or (all_experts is not None and end > all_experts):
            raise ValueError(
                f"first_expert must place the {module.num_experts} experts among all_experts = "
                f"{all_experts}, but is {first_expert}"
            )
        module.first_expert, module.all_experts = first_expert, all_experts
        return module

    @classmethod
    def of(
        cls,
        projections: Sequence[Projection],
        quantize_input: InputChoice,
        activation: str,
        limit: float | None,
        *,
        copy_codes: bool = True,
    ) -> NVFP4Experts:
        count, n, half_k = projections[0].codes.shape
        module = cls(
            count,
            2 * half_k,
            n,
            quantize_input=quantize_input,
            activation=activation,
            limit=limit,
            device="meta",
        )
        return module.hold(projections, copy_codes=copy_codes)

    def shard(self, mesh: DeviceMesh) -> NVFP4Experts:
        """A module for this rank's equal share of the experts, on the mesh's device.

        Every rank passes the same tokens and choices, and an all-reduce gives each the whole sum.
        """
        sharding.require_whole(self.mesh)
        part = sharding.share(mesh, "E", self.num_experts, 1, "experts")
        projections = [sharding.some_experts(w.projection(), part) for w in self.packed()]
        module = self.of(projections, self.requested_input, self.activation, self.limit)
        module.first_expert = self.first_expert + part.start
        module.all_experts = self.all_experts or self.first_expert + self.num_experts
        module.mesh = mesh
        return module.to(mesh.device_type)

    def forward(
        self, x: Tensor, expert_ids: Tensor, weights: Tensor, expert_map: Tensor | None = None
    ) -> Tensor:
        """For each token, the sum of its experts' outputs, each times its weight.

        Args:
            x: (T, K) in fp16 or bf16, as the result is.
            expert_ids: (T, top) in int64 or int32. An id out of range adds nothing.
            weights: (T, top) in fp32, fp16 or bf16.
            expert_map: for each id, the place of that expert in this layer, or -1 if another rank
                has it. It takes the place of `first_expert` and `all_experts`.
        """
        children: Any = self._modules
        gate = None if children["gate_proj"] is None else children["gate_proj"].fetch()
        up, down = children["up_proj"].fetch(), children["down_proj"].fetch()
        rules.require_rank("x", x, 2, "(T, K)")
        rows = token_rows(x, self.hidden_size, up[0])

        first, count = self.first_expert, self.all_experts or 0
        if expert_map is not None:
            expert_ids, first, count = _mapped(expert_ids, expert_map), 0, expert_map.shape[0]
        stacks = *(gate[:3] if gate else (None,) * 3), *up[:3], *down[:3]
        arguments = rows, expert_ids, weights, *stacks, first, self.activation, self.limit, count
        rounds = self.requested_input
        rounds = children[self.PROJECTIONS[0]].gains_by_rounding if rounds is None else rounds
        if rounds is True:
            inputs = gate and _input_factors(gate), _input_factors(up), _input_factors(down)
            y = registry.quantized_experts(*arguments, *inputs)
        else:
            y = (registry.fp8_experts if rounds == FP8 else registry.experts)(*arguments)
        y = as_output(y, self.hidden_size, x.shape)
        return y if self.mesh is None else sharding.summed(y, self.mesh)

    @staticmethod
    def require_activation(activation: str, limit: float | None) -> None:
        rules.require_gate(activation, limit, gated=activation != UNGATED)

    def parse(self, tensors: Mapping[str, Tensor], prefix: str) -> list[Projection]:
        return _parse(tensors, prefix, self.activation)

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, "
            f"{self.describe_input()}{self.describe_gate()}"
        )


def _parse(tensors: Mapping[str, Tensor], prefix: str, activation: str) -> list[Projection]:
    return parse_experts(options.without(tensors, prefix), prefix, gated=activation != UNGATED)


def _input_factors(operands: Operands) -> Tensor:
    """A zero gives each of an expert's rows a factor of its own."""
    *_, factors, fixed = operands
    return torch.zeros_like(factors) if fixed is None else fixed


def _mapped(expert_ids: Tensor, expert_map: Tensor) -> Tensor:
    for name, ids in (("expert_ids", expert_ids), ("expert_map", expert_map)):
        rules.require_dtype(name, ids, torch.int64, torch.int32)
    rules.require_rank("expert_map", expert_map, 1, "(all experts)")
    known = expert_ids.clamp(0, expert_map.shape[0] - 1)
    return expert_map[known].where(known == expert_ids, -1)
