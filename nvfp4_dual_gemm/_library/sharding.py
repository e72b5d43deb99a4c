"""A rank's share of a projection."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch.distributed as dist
from torch import Tensor

from .checkpoint.tensors import Projection
from .layout import GROUP

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def share(mesh: DeviceMesh, axis: str, size: int, multiple: int, unit: str) -> slice:
    """This rank's equal part of `size`."""
    if mesh.ndim != 1:
        raise ValueError(f'mesh must be 1-D, like mesh["tp"], but has shape {mesh.shape}')
    if size % (mesh.size() * multiple):
        amount = f"a multiple of {multiple}" if multiple > 1 else "the same number of"
        raise ValueError(
            f"each of mesh's {mesh.size()} ranks must get {amount} {unit}, but {axis} = {size}"
        )
    width, rank = size // mesh.size(), mesh.get_local_rank()
    return slice(rank * width, (rank + 1) * width)


def some_outputs(p: Projection, part: slice) -> Projection:
    bias = None if p.bias is None else p.bias[part]
    factor = p.factor[part] if p.factor.dim() else p.factor
    return replace(p, codes=p.codes[part], scales=p.scales[part], factor=factor, bias=bias)


def some_inputs(p: Projection, part: slice) -> Projection:
    """The bias stays with the first part, so that the sum of the parts has it once."""
    return replace(
        p,
        codes=p.codes[:, part.start // 2 : part.stop // 2],
        scales=p.scales[:, part.start // GROUP : part.stop // GROUP],
        bias=None if part.start else p.bias,
    )


def some_experts(p: Projection, part: slice) -> Projection:
    input_factor = None if p.input_factor is None else p.input_factor[part]
    return Projection(p.codes[part], p.scales[part], p.factor[part], input_factor)


def summed(y: Tensor, mesh: DeviceMesh) -> Tensor:
    dist.all_reduce(y, group=mesh.get_group())
    return y


def require_whole(mesh: DeviceMesh | None) -> None:
    if mesh is not None:
        raise ValueError("the module must be whole, but is a shard that sums over a mesh already")
