"""Has `num_parameters` count packed weights, which are buffers of two weights a byte."""

import copy
from functools import partial
from typing import Any

from .._library.packed import PackedWeight


def count_packed_weights(model: Any) -> None:
    """The method holds a twin that shares the model's modules.

    With the model itself it would form a cycle, and `del model` would not free the GPU's memory.
    """
    vars(model).pop("num_parameters", None)
    model.num_parameters = partial(_num_parameters, copy.copy(model))


def _num_parameters(
    model: Any, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    total: int = model.num_parameters(only_trainable, exclude_embeddings)
    for packed in () if only_trainable else model.modules():
        if isinstance(packed, PackedWeight):
            experts = packed.weight.shape[:-2].numel()
            total += (
                experts * packed.out_features * (packed.in_features + (packed.bias is not None))
            )
    return total
