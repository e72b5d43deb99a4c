"""The operation in plain torch, summed in float64, on the CPU or any GPU.

This file shares nothing with the kernels, and reads the row-major scales where they read the
blocked ones. `__all__` is what the contest's own reference.py offers too, so a submission may count
on no more.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

if TYPE_CHECKING:
    from task import input_t, output_t

__all__ = ["check_implementation", "generate_input", "ref_kernel"]

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # E2M1 codes 0 to 7; 8 to 15 are negative.
_NAN_SCALE = 0x7F
_TOLERANCE = 1e-3  # Both absolute and relative.
_ROWS_AT_ONCE = 4096  # Bounds the float64 temporaries.
_MISMATCHES_SHOWN = 5


def generate_input(m: int, n: int, k: int, l: int, seed: int) -> input_t:
    """Draws from the contest's distribution, on the GPU if there is one.

    Codes have magnitudes up to 1.5 and scales are uniform in [0, 1). Where the contest leaves noise
    (in c and in the padding of the blocked scales) this leaves NaN, which no check overlooks.
    """
    if min(m, n, k, l) < 0 or k % 16:
        raise ValueError(f"sizes must be 0 or more and k a multiple of 16, but are {m, n, k, l}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator(device).manual_seed(seed)
    codes, scales = [], []
    for rows in (m, n, n):
        packed = torch.empty(l, rows, k // 2, dtype=torch.uint8, device=device)
        codes.append(packed.random_(generator=generator) & 0xBB)
        uniform = torch.rand(l, rows, k // 16, generator=generator, device=device)
        scales.append(uniform.to(torch.float8_e4m3fn).view(torch.uint8))
    return assemble(codes, scales)


def ref_kernel(data: input_t) -> output_t:
    """Returns silu(A @ B1.T) * (A @ B2.T) as a new tensor laid out like c. It leaves c alone."""
    a, b1, b2, sfa, sfb1, sfb2 = (tensor.view(torch.uint8) for tensor in data[:6])
    m, n, l = a.shape[0], b1.shape[0], a.shape[2]
    out = torch.empty(l, m, n, dtype=torch.float16, device=a.device)
    for batch in range(l):
        gate_weights = decode(b1[..., batch], sfb1[..., batch])
        up_weights = decode(b2[..., batch], sfb2[..., batch])
        for first in range(0, m, _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            x = decode(a[rows, :, batch], sfa[rows, :, batch])
            out[batch, rows] = torch.nn.functional.silu(x @ gate_weights.T) * (x @ up_weights.T)
    return out.permute(1, 2, 0)


def check_implementation(data: input_t, output: output_t) -> tuple[bool, str]:
    """Says whether every element of `output` is right for `data`, and where it is not.

    The rule is |out - ref| <= 1e-3 + 1e-3 |ref|, with NaN and infinities in the same places.
    """
    return compare(output, ref_kernel(data))


def compare(output: output_t, expected: Tensor) -> tuple[bool, str]:
    if not isinstance(output, Tensor):
        return False, f"the output must be a tensor, but is {type(output).__name__}"
    for quality in ("shape", "dtype", "device"):
        wanted, found = getattr(expected, quality), getattr(output, quality)
        if found != wanted:
            return False, f"the output's {quality} must be {wanted}, but is {found}"
    wrong = ~torch.isclose(output.float(), expected.float(), _TOLERANCE, _TOLERANCE, equal_nan=True)
    if not wrong.any():
        return True, ""
    places = wrong.nonzero()
    spans = zip("mnl", places.amin(0).tolist(), places.amax(0).tolist(), strict=True)
    lines = [
        f"{len(places)} of {wrong.numel()} outputs are wrong, within "
        + ", ".join(f"{axis} = {low}..{high}" for axis, low, high in spans)
    ]
    for m, n, l in places[:_MISMATCHES_SHOWN].tolist():
        lines.append(f"c[{m}, {n}, {l}] is {output[m, n, l]:.6g}, not {expected[m, n, l]:.6g}")
    return False, "\n".join(lines)


def decode(packed: Tensor, scales: Tensor) -> Tensor:
    """Turns bytes of codes (rows, K/2) and of scales (rows, K/16) into float64 values (rows, K)."""
    values = [*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES)]
    pairs = [(values[byte & 15], values[byte >> 4]) for byte in range(256)]
    table = torch.tensor(pairs, dtype=torch.float64, device=packed.device)
    blocks = table.index_select(0, packed.flatten().int()).view(*scales.shape, 16)
    return blocks.mul_(scales.view(torch.float8_e4m3fn).float().unsqueeze(-1)).flatten(1)


def assemble(
    codes: Sequence[Tensor], scales: Sequence[Tensor], padding: int = _NAN_SCALE
) -> input_t:
    """Makes the ten tensors from the bytes of A, B1 and B2: (L, rows, K/2) and (L, rows, K/16)."""
    (l, m, _), n = codes[0].shape, codes[1].shape[1]
    c = torch.full((l, m, n), torch.nan, dtype=torch.float16, device=codes[0].device)
    tensors = (
        *(x.permute(1, 2, 0).view(torch.float4_e2m1fn_x2) for x in codes),
        *(x.permute(1, 2, 0).view(torch.float8_e4m3fn) for x in scales),
        *(_blocked(x, padding).view(torch.float8_e4m3fn) for x in scales),
        c.permute(1, 2, 0),
    )
    return cast("input_t", tensors)


def _blocked(scales: Tensor, padding: int) -> Tensor:
    """Puts scale (l, r, g) at [r % 32, r % 128 // 32, r // 128, g % 4, g // 4, l]."""
    l, rows, groups = scales.shape
    row_blocks, k_blocks = -(-rows // 128), -(-groups // 4)
    padded = scales.new_full((l, row_blocks * 128, k_blocks * 4), padding)
    padded[:, :rows, :groups] = scales
    in_memory = padded.view(l, row_blocks, 4, 32, k_blocks, 4).permute(0, 1, 4, 3, 2, 5)
    return in_memory.contiguous().permute(3, 4, 1, 5, 2, 0)
