"""The quantise kernels in the emulator, against the CPU. Blackwell has its own rounding to E2M1."""

from pathlib import Path

import pytest
import torch
from library_data import hard_rows, same_bits

from nvfp4_dual_gemm.emulator import api

ENTRY = Path(__file__).with_name("quantize_entry.cu")
OPERATORS = torch.ops.nvfp4_dual_gemm

pytestmark = [
    pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str),
    pytest.mark.parametrize("arch", [90, 100, 80, pytest.param(120, marks=pytest.mark.slow)]),
]


def rows(dtype, count, k):
    """Groups of every hard kind, in rows with gaps between them."""
    groups = hard_rows(dtype).view(-1, 16)
    chosen = torch.randint(
        len(groups), (count * (k // 16 + 1),), generator=torch.Generator().manual_seed(0)
    )
    x = groups[chosen].view(count, -1)
    x[::7, 5] = torch.nan
    return x[:, :k]


def assert_writes(expected, arch, **inputs):
    names = ("codes", "scales", "row_factors")
    outputs = dict(zip(names, (t.clone() for t in expected), strict=False))
    for t in outputs.values():
        t.view(torch.uint8).bitwise_not_()
    api.call(ENTRY, inputs | outputs, writable=outputs, arch=arch)
    for (name, got), right in zip(outputs.items(), expected, strict=True):
        assert same_bits(got, right), f"the {name} differ"


@pytest.mark.parametrize("factor", [1.0, 0.37, 1e-42])
def test_quantize(factor, dtype, arch):
    x, factor = rows(dtype, 130, 1040), torch.tensor(factor)
    assert_writes(OPERATORS.quantize(x, factor, 1.0), arch, x=x, factor=factor)


@pytest.mark.parametrize(
    ("shape", "fixed"),
    [
        ((260, 528), None),
        ((3, 1040), (0.0, 0.0)),
        ((130, 208), (0.1, 0.37)),
        ((9, 16), (1e-42, 0.0)),
        ((1, 70000), None),
    ],
    ids=str,
)
def test_quantize_tokens(shape, fixed, dtype, arch):
    x = rows(dtype, *shape)
    x[0, -1] = torch.finfo(dtype).max  # Beyond what a CTA holds, in the longest row.
    factor, other = torch.tensor(fixed) if fixed else (None, None)
    expected = OPERATORS.quantize_tokens(x, factor, other)
    assert_writes(expected, arch, x=x, factor=factor, other=other)
