"""Brings modules that earlier releases pickled up to date. Their state_dicts load as they are.

Format 1 (d5662a9) has only NVFP4SwiGLU, with both projections in buffers of its own.
Format 2 (292ec37) has PackedWeights, and `quantize_input` as a plain attribute. Only the layers of
a whole model are padded, and they keep their true sizes in `shape`.
"""

from typing import Any

from .checkpoint.tensors import Projection
from .layout import GROUP, unblock
from .options import KEY


def upgrade_weight(weight: Any) -> None:
    state = vars(weight)
    if "gains_by_rounding" in state:
        return
    shape = state.pop("shape", None)
    if state.pop("is_padded", False):
        weight.out_features, weight.in_features = shape
        weight.register_buffer("weight", weight.weight, persistent=False)
        if weight.bias is not None:
            weight.bias = weight.bias[: weight.out_features].clone()
    if weight.weight.dim() == 3 and weight.input_scale is not None:
        weight.input_scale = weight.input_scale.new_zeros(len(weight.weight))


def upgrade_layer(layer: Any, weight_type: type) -> None:
    if KEY in layer._buffers:
        return
    state = vars(layer)
    if "_gate_codes" in layer._buffers:
        _upgrade_format_1(layer, weight_type)
    outcome = state.pop("quantize_input", None)
    layer._chosen_input = state.pop("requested_input", outcome)
    layer._await_loader()


def _upgrade_format_1(layer: Any, weight_type: type) -> None:
    old = dict(layer.named_buffers(recurse=False))
    for name in ("_alpha1", "_alpha2", "_input_factor", *old):
        layer._buffers.pop(name, None)
        layer._non_persistent_buffers_set.discard(name)
    vars(layer).update(quantize_input=True, activation="silu", limit=None)
    n, k = layer.out_features, layer.in_features
    for name, factor in zip(("gate", "up"), old["_weight_factors"], strict=True):
        scales = unblock(old[f"_{name}_scales"], n, k // GROUP)
        weight = weight_type((n, k), device="meta").train(layer.training)
        weight.hold(Projection(old[f"_{name}_codes"], scales, factor, old.get("_input_factor")))
        layer.add_module(f"{name}_proj", weight)
