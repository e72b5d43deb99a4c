"""Tied weights of which one is quantised.

Each that the checkpoint stores stands alone, as a head that was quantised beside a 16-bit embedding
does. The others follow one that is stored. `tie_word_embeddings` stays as it is, since some models
scale their output by it.
"""

from collections.abc import Collection, Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from .stored_layers import take_out_of_state


def untie(model: Any, quantised: Collection[str], stored: Collection[str]) -> dict[str, str]:
    """Takes the keys of parameters, and returns each that must follow another, with that one."""
    groups: dict[str, list[str]] = {}
    for target, source in model.all_tied_weights_keys.items():
        groups.setdefault(source, [source]).append(target)
    untied: set[str] = set()
    followers: dict[str, str] = {}
    for group in groups.values():
        if any(key in quantised for key in group):
            untied.update(group)
            if leader := next((key for key in group if key in stored), None):
                followers |= {key: leader for key in group if key not in stored}

    for name, part in model.named_modules():
        if untied and isinstance(part, PreTrainedModel):
            own = part.get_expanded_tied_weights_keys()
            part._tied_weights_keys = _without(own, name, untied)  # type: ignore[assignment]
            part.all_tied_weights_keys = _without(part.all_tied_weights_keys, name, untied)
    for key in followers:
        owner, _, leaf = key.rpartition(".")
        take_out_of_state(model.get_submodule(owner), leaf)
    return followers


def retie(model: Any, followers: Mapping[str, str]) -> None:
    """Once the layers are restored. A packed layer's bias is no parameter, so it is not shared."""
    for key, leader in followers.items():
        owner, _, leaf = key.rpartition(".")
        module, tensor = model.get_submodule(owner), model.get_parameter_or_buffer(leader)
        if leaf in module._buffers:
            continue
        if isinstance(tensor, nn.Parameter):
            model._tied_weights_keys[key] = model.all_tied_weights_keys[key] = leader
            setattr(module, leaf, tensor)
        else:
            setattr(module, leaf, nn.Parameter(tensor.clone()))


def _without(ties: Mapping[str, str], name: str, keys: Collection[str]) -> dict[str, str]:
    return {t: s for t, s in ties.items() if f"{name}.{t}".lstrip(".") not in keys}
