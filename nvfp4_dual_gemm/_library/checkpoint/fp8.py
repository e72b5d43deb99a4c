"""The FP8 layers that some checkpoints hold beside their NVFP4 ones."""

import re
from collections.abc import Iterator

from torch import Tensor

from .config import Config, section

# As ModelOpt and compressed-tensors name them, as DeepSeek-V3 does, and as V4 does. All multiply.
SCALE_NAMES = ("weight_scale", "weight_scale_inv", "scale")

Block = tuple[int, int]  # The rows and the columns that share a scale.


def decode(weight: Tensor, scales: Tensor, block: Block) -> Tensor:
    grid = _grid(scales).float()
    for axis, size in enumerate(weight.shape):
        if grid.shape[axis] > 1:
            grid = grid.repeat_interleave(block[axis], axis).narrow(axis, 0, size)
    return weight.float() * grid


def find_block(config: Config, key: str, weight: Tensor, scales: Tensor) -> Block:
    """The block of the scales at `key`. The last may be cut short, so shapes do not tell."""
    if not scales.is_floating_point() or not scales.float().isfinite().all():
        raise ValueError(f"{key} must hold finite floats, but is {scales.dtype} and does not")
    (n, k), (down, across) = weight.shape, _grid(scales).shape
    even = n // down, k // across
    if down in (1, n) and across == 1:
        return even

    stated = set(_stated_blocks(config, key.rpartition(".")[0]))
    if not stated and not any(size & (size - 1) for size in even):
        stated = {even} if (even[0] * down, even[1] * across) == (n, k) else set()
    fitting = [b for b in stated if (-(-n // b[0]), -(-k // b[1])) == (down, across)]
    if len(fitting) != 1:
        raise ValueError(
            f"{key} must have a scale for the tensor, each row or each block of {(n, k)}, but is "
            f"{tuple(scales.shape)}, and the config gives {sorted(stated) or 'no block size'}"
        )
    return fitting[0]


def _grid(scales: Tensor) -> Tensor:
    """ModelOpt stores those of blocks as (down, 1, across, 1)."""
    return scales.reshape(len(scales) if scales.dim() else 1, -1)


def _stated_blocks(config: Config, name: str) -> Iterator[Block]:
    scheme = {**section(config.modelopt, "quantization"), **config.scheme()}
    if block := scheme.get("weight_block_size"):
        yield block[0], block[1]

    layers = section(scheme, "quantized_layers")
    for owner in (name, re.sub(r"\.\d+\.\w+$", "", name)):  # Experts may have one entry.
        if "FP8_PB" in str((layer := section(layers, owner)).get("quant_algo")):
            yield (layer.get("group_size") or 128,) * 2

    # In compressed-tensors, a layer's name goes before a pattern, and that before a class.
    ranked: dict[int, list[Block]] = {}
    for group in section(scheme, "config_groups").values():
        weights = section(group, "weights")
        block = weights.get("block_structure") or (1, weights.get("group_size"))
        for target in group.get("targets", ()) if weights.get("num_bits") == 8 else ():
            is_pattern = target.startswith("re:") and re.match(target[3:], name)
            tests = target == name, is_pattern, target == "Linear", True
            rank = next(rank for rank, passes in enumerate(tests) if passes)
            ranked.setdefault(rank, []).extend([(block[0], block[1])] if block[1] else [])
    yield from ranked[min(ranked)] if ranked else ()
