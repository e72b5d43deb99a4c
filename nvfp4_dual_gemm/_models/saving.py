"""A model's tensors and its quantisation config, as ModelOpt exports them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from .._library.checkpoint.tensors import Projection, join_scales, to_modelopt
from .._library.options import InputChoice
from . import schemes
from .experts_interface import UNGATED_NAMING
from .layers import FusedExperts, FusedMLP, PackedLayer, original_modules
from .origin import Origin
from .stored_names import StoredNames


def export(model: Any, origin: Origin) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    """The tensors under their stored keys, and the config, or None if no layer is quantised.

    If the source's config is still true of them, it is kept, and expanded layers are written as
    they were stored.
    """
    layers = {n: m for n, m in original_modules(model).items() if isinstance(m, PackedLayer)}
    linears: dict[str, Projection] = {}
    experts: dict[str, list[Projection]] = {}
    choices: dict[str, InputChoice] = {}
    for name, layer in layers.items():
        if isinstance(layer, FusedExperts):
            experts[name] = [_on_cpu(weight.projection()) for weight in layer.packed()]
        else:
            own = dict(_linears(name, layer))
            linears |= own
            choices |= dict.fromkeys(own, layer.requested_input)
    state = _plain_state(model)
    names = StoredNames(model, origin, state.keys(), linears.keys(), experts.keys())

    stored_choices = {names.linear(name)[:-1]: choice for name, choice in choices.items()}
    stored_choices |= {names.experts(name)[:-1]: layers[name].requested_input for name in experts}

    tensors = dict(origin.unused)
    for name, projection in linears.items():
        tensors |= to_modelopt(projection, names.linear(name))
    for name in list(experts):
        stacks = experts.pop(name)
        usual = names.gated_expert_names() if len(stacks) == 3 else UNGATED_NAMING
        tensors |= _apart(stacks, names.experts(name), origin.expert_names.get(name, usual))

    expanded = {key: t for matrix in origin.expanded for key, t in matrix.tensors.items()}
    is_described = origin.formats and origin.formats == schemes.formats([*tensors, *expanded])
    is_as_stored = is_described and all(matrix.is_unchanged(state) for matrix in origin.expanded)
    if is_as_stored:
        tensors |= expanded
        replaced = {id(state[matrix.key]) for matrix in origin.expanded}
        state = {key: tensor for key, tensor in state.items() if id(tensor) not in replaced}
    distinct = _distinct(model, state)
    tensors |= names.plain(distinct)

    if is_as_stored:
        scheme = dict(origin.scheme)
    elif schemes.formats(tensors):
        tied = (names.keys[key] for key in state.keys() - distinct.keys())
        scheme = schemes.describe(tensors, tied, origin.scheme)
    else:
        return tensors, None
    return tensors, scheme | schemes.input_choices(stored_choices)


def _linears(name: str, layer: Any) -> Iterator[tuple[str, Projection]]:
    """The linear layers that a packed one stands for."""
    projections = [_on_cpu(weight.projection()) for weight in layer.packed()]
    if not isinstance(layer, FusedMLP):
        yield name, projections[0]
        return
    if len(layer.form.inputs) == 1:
        gate, up = projections
        if gate.factor != up.factor:
            raise ValueError(
                f"{name} must have one weight factor, as its gate and up are stored joined"
            )
        scales = join_scales(torch.cat, [gate.scales, up.scales])
        projections = [replace(gate, codes=torch.cat([gate.codes, up.codes]), scales=scales)]
    yield from zip((f"{name}.{child}" for child in layer.form.inputs), projections, strict=True)


def _on_cpu(projection: Projection) -> Projection:
    """One layer at a time, so that a full GPU can save."""
    parts = vars(projection).items()
    return replace(projection, **{name: t.cpu().contiguous() for name, t in parts if t is not None})


def _apart(stacks: Sequence[Projection], prefix: str, names: Sequence[str]) -> dict[str, Tensor]:
    return {
        key: tensor[expert].clone()
        for name, stack in zip(names, stacks, strict=True)
        for expert in range(len(stack.codes))
        for key, tensor in to_modelopt(stack, f"{prefix}{expert}.{name}.").items()
    }


def _plain_state(model: nn.Module) -> dict[str, Tensor]:
    """The state of all but the packed layers, under the original modules' names."""

    def drop_own(layer: Any, state: dict[str, Tensor], prefix: str, _metadata: Any) -> None:
        down = prefix + "down_proj."
        for key in list(_trailing_keys(state, prefix)):
            tensor = state.pop(key)
            if isinstance(layer, FusedMLP) and key.startswith(down):
                state[f"{prefix}{layer.form.down}.{key.removeprefix(down)}"] = tensor

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, PackedLayer):
                hooks.enter_context(module.register_state_dict_post_hook(drop_own))
        return model.state_dict(keep_vars=True)


def _trailing_keys(state: Mapping[str, Tensor], prefix: str) -> Iterator[str]:
    """A module's keys, just after it has added them."""
    for key in reversed(state.keys()):  # type: ignore[call-overload]
        if not key.startswith(prefix):
            return
        yield key


def _distinct(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What transformers would save of it, which must be settled while the keys are the model's."""
    ignored = model._keys_to_ignore_on_save or ()
    kept = {key: tensor for key, tensor in state.items() if key not in ignored}
    return {
        key: load_offloaded_parameter(model, key) if tensor.is_meta else tensor.detach()
        for key, tensor in remove_tied_weights_from_state_dict(kept, model).items()
    }
