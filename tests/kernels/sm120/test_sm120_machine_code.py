"""What ptxas makes of the GeForce kernel, against an RTX 5090's published rates."""

import re

import pytest

from disassembly import assert_clean, compiled, parse
from nvfp4_dual_gemm._library.binaries import Binary

# 1,676 TFLOP/s from 170 SMs at 2.407 GHz. An SM has four schedulers, and 32 banks of 4 bytes.
CYCLES_PER_MMA = 2 * 16 * 8 * 64 / (1676e12 / 170 / 2.407e9)
ISSUE_SLOTS_PER_MMA, SHARED_BYTES_PER_MMA = 4 * CYCLES_PER_MMA, 128 * CYCLES_PER_MMA


@pytest.fixture(
    params=[
        ("120a", "gated_gemm"),
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in [
                ("120a", "gemm"),
                ("121a", "gated_gemm"),
                ("121a", "gemm"),
                ("120f", "gemm"),
            ]
        ),
    ],
    ids="-".join,
)
def kernels(request):
    """Each config's instructions and labels, by its rows and columns."""
    target, operation = request.param
    report, listings = compiled(target, binary=Binary(operation, "Nvfp4"))
    assert_clean(report, target)
    # setmaxnreg would wait for ever in a CTA that started with fewer.
    assert re.findall(r"(?s)entry function '\w*sm120.*?Used (\d+) registers", report) == ["168"] * 4
    sizes = (map(int, re.search(r"Li(\d+)ELi(\d+)E", name).groups()) for name in listings)
    return dict(zip(map(tuple, sizes), map(parse, listings.values()), strict=True))


def main_loop(code, labels):
    mmas = [i for i, instruction in enumerate(code) if "OMMA" in instruction]
    for end in range(mmas[-1], len(code)):
        target = re.search(r"BRA.*(\.L_x_\d+)", code[end])
        if target and labels[target[1]] <= mmas[0]:
            return code[labels[target[1]] : end + 1]


def count(pattern, code):
    return sum(bool(re.search(pattern, instruction)) for instruction in code)


def test_loads_are_instructions_and_registers_move(kernels):
    for code, _ in kernels.values():
        assert (count("UTMALDG", code), count("CALL", code)) == (6, 0)
        assert count("USETMAXREG", code) == 2


def test_a_stage_is_freed_only_after_its_last_mma(kernels):
    """TMA can overtake a read of shared memory that is still queued."""
    for kernel in kernels.values():
        marks = re.findall(r"OMMA|LDS|SYNCS\.ARRIVE", " ".join(main_loop(*kernel)))
        assert marks[-2:] == ["OMMA", "SYNCS.ARRIVE"]


@pytest.mark.parametrize(("rows", "columns", "most"), [(128, 128, 0.5), (128, 64, 0.75)])
def test_the_mma_bounds_the_main_loop(kernels, rows, columns, most):
    """Shorter tiles are for few tokens, where memory is the bound."""
    loop = main_loop(*kernels[rows, columns])
    mmas = count("OMMA", loop)
    assert mmas == rows * 2 * columns * 128 // (16 * 8 * 64) // 8
    # A load of scales counts as two passes over the banks. TMA's writes take their share too.
    written = (rows + 2 * columns) * 64 + 3 * 1024
    shared_bytes = 512 * count("LDSM", loop) + 256 * count(r"LDS\b", loop) + written / 8
    print(f"{len(loop) / mmas:.1f} instructions and {shared_bytes / mmas:.0f} bytes for each MMA")
    assert len(loop) / mmas < 0.25 * ISSUE_SLOTS_PER_MMA
    assert shared_bytes / mmas < most * SHARED_BYTES_PER_MMA
