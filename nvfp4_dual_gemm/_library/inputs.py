"""From a layer's input to the rows that the operators take, and from their rows to its output."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from . import registry, rules


def multiplies_in_fp4(device: torch.device) -> bool:
    """B200, B300, RTX 50 and DGX Spark. Elsewhere, a 16-bit input is both faster and closer."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (10, 12)


def token_rows(x: Tensor, k: int, codes: Tensor) -> Tensor:
    """(..., K) as a matrix that is padded as `codes` are. Under autocast, fp32 becomes 16-bit."""
    rules.require_dense("x", x)
    shape = x.shape
    if not shape or shape[-1] != k:
        rules.refuse(f"x must have shape (..., {k}), but has {tuple(shape)}")
    if x.device != codes.device:
        rules.refuse(f"x must be on the module's device, {codes.device}, but is on {x.device}")
    if x.dtype not in rules.HALF_DTYPES:
        if x.dtype == torch.float32 and not x.is_meta and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        rules.require_dtype("x", x, *rules.HALF_DTYPES)
    if len(shape) != 2:
        x = x.reshape(-1, k)
    return functional.pad(x, (0, -k % rules.K_MULTIPLE)) if k % rules.K_MULTIPLE else x


def first_operand(
    rows: Tensor, quantize: bool, fixed1: Tensor | None, fixed2: Tensor | None = None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The a, sfa and row_factors of a layer's product."""
    return registry.quantize_tokens(rows, fixed1, fixed2) if quantize else (rows, None, None)


def as_output(rows: Tensor, n: int, input_shape: Sequence[int]) -> Tensor:
    """Without the padding, and with the input's leading axes."""
    if rows.shape[1] != n:
        rows = rows[:, :n].clone(memory_format=torch.contiguous_format)
    return rows if len(input_shape) == 2 else rows.view(*input_shape[:-1], n)
