"""A linear layer that was merged from several, such as q, k and v, each with its own factors."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from .tensors import Projection, Tensors, _factors, _layout, parse_linear


def parse_merged(tensors: Tensors, prefix: str, parts: Sequence[int] | None = None) -> Projection:
    """`parse_linear`, but the factors may have a value for each part, whose N are `parts`.

    Without `parts`, each output may be a part, as in a merged layer's state. Where the weight
    factors differ, the result has one for each output. The largest input factor clips least.
    """
    layout = _layout(tensors, [prefix])
    names = [n for n in (layout.weight_factor, layout.input_factor) if prefix + n in tensors]
    firsts = {prefix + name: tensors[prefix + name].flatten()[:1] for name in names}
    whole = parse_linear({**tensors, **firsts}, prefix)
    n = len(whole.codes)
    if parts is not None and (sum(parts) != n or min(parts, default=0) <= 0):
        raise ValueError(f"parts must be positive and add up to N = {n}, but are {list(parts)}")

    def values(name: str, count: int) -> torch.Tensor:
        if tensors[prefix + name].numel() == 1:
            count = 1
        return _factors(tensors, prefix, name, layout, (count,), 1)[0]

    factor, input_factor = values(layout.weight_factor, n if parts is None else len(parts)), None
    if whole.input_factor is not None:
        input_factor = values(layout.input_factor, 1 if parts is None else len(parts)).max()
    if len(factor) == 1 or (parts and not factor.is_meta and (factor == factor[0]).all()):
        factor = factor[0]
    elif parts:
        factor = torch.cat([value.expand(size) for value, size in zip(factor, parts, strict=True)])
    return replace(whole, factor=factor, input_factor=input_factor)
