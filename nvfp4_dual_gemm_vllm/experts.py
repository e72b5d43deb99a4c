"""Routed experts. vLLM routes, runs any shared experts, and sums over the ranks."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.utils.math_utils import round_up

from nvfp4_dual_gemm import NVFP4Experts

from . import NAME
from .method import GROUP, Method, Names

_ACTIVATIONS = {"silu": "silu", "gelu_tanh": "gelu_tanh", "relu2_no_mul": "relu2"}


class NVFP4ExpertsMethod(Method, FusedMoEMethodBase):
    """`theirs` is vLLM's method for the layer, which makes the tensors that vLLM's loader fills."""

    def __init__(self, names: Names, prefix: str, theirs: FusedMoEMethodBase) -> None:
        FusedMoEMethodBase.__init__(self, theirs.moe)
        Method.__init__(self, names, prefix, weight_only=theirs.use_a16)
        self.theirs = theirs
        self.expert_map: Tensor | None = None

    def maybe_roundup_sizes(self, hidden_size: int, share: int, *_: Any) -> tuple[int, int]:
        """Ranks divide an expert between groups, and the last has zeros for what it lacks."""
        self.moe.tp_shard_with_padding = share % GROUP != 0
        return hidden_size, round_up(share, GROUP)

    def create_weights(self, layer: nn.Module, **sizes: Any) -> None:
        self._require_servable(layer)
        self.theirs.create_weights(layer, **sizes)
        for stem in ("w13_", "w2_"):
            self.mark_unloaded(layer, stem)

    def _require_servable(self, layer: Any) -> None:
        moe, parallel = self.moe, self.moe.moe_parallel_config
        activation = moe.activation.value
        refusals = {
            f"their activation is {activation}": activation not in _ACTIVATIONS,
            f"their gate has an alpha of {moe.swiglu_alpha}": moe.swiglu_alpha not in (None, 1),
            f"their gate has a beta of {moe.swiglu_beta}": moe.swiglu_beta not in (None, 0),
            f"their {activation} has a limit": activation != "silu" and moe.swiglu_limit,
            "they have biases": moe.has_bias,
            "several weigh their inputs": layer.apply_router_weight_on_input and layer.top_k > 1,
            "LoRA may adapt them. List the other layers in --lora-target-modules": (
                moe.is_lora_enabled
            ),
            "--enable-eplb would move them between ranks": parallel.enable_eplb,
            f"--all2all-backend is {parallel.all2all_backend}, and not allgather_reducescatter": (
                parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels
            ),
        }
        for cause, holds in refusals.items():
            if holds:
                raise ValueError(f"{NAME} cannot serve the experts {self.prefix}, as {cause}")

    def get_fused_moe_quant_config(self, layer: nn.Module) -> None:
        return None

    def pack(self, layer: Any, owners: list[nn.Module]) -> nn.Module:
        first = "gate_up_proj" if self.moe.is_act_and_mul else "up_proj"
        tensors: dict[str, Tensor] = {}
        for stem, projection in (("w13_", first), ("w2_", "down_proj")):
            loaded = self.take(layer, stem)
            if self.names.input_factor in loaded:  # An expert that calibration missed has none.
                loaded[self.names.input_factor].nan_to_num_(0)
            parts = 2 if projection == "gate_up_proj" else 1
            self.require_loaded(loaded[self.names.codes].unflatten(1, (parts, -1)))
            tensors |= {f"{self.prefix}.{projection}.{name}": t for name, t in loaded.items()}
        return NVFP4Experts.from_tensors(
            tensors,
            self.prefix,
            activation=_ACTIVATIONS[self.moe.activation.value],
            limit=self.moe.swiglu_limit,
            quantize_input=self.quantize_input,
            first_expert=self._place(layer.expert_map),
            all_experts=self.moe.num_experts,
        )

    def _place(self, expert_map: Tensor | None) -> int:
        """This rank's first expert. Only a scattered share needs the map, which costs launches."""
        if expert_map is None:
            return 0
        ids = (expert_map >= 0).nonzero().flatten()
        if torch.equal(expert_map[ids].long(), ids - ids[0]):
            return int(ids[0])
        self.expert_map = expert_map
        return 0

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        if layer.apply_router_weight_on_input:
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        return layer.packed(x, topk_ids, topk_weights, self.expert_map)


class ModelOptNVFP4ExpertsMethod(NVFP4ExpertsMethod):
    """vLLM's loader knows ModelOpt's tensors by that word in the name of this class."""

    def uses_weight_scale_2_pattern(self) -> bool:
        return True
