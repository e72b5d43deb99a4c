"""sm_120's block-scaled mma.sync: its layout is held to CUTLASS's, and its sums to mmasim's."""

import itertools

import pytest
import torch
from probing import KERNELS, emulate
from test_mma_arithmetic import assert_identical, operands, sim

from nvfp4_dual_gemm.emulator import api

FORMS = [
    "kind::mxf4nvf4.block16.f32.e2m1.e2m1.f32.ue4m3",
    "kind::mxf4nvf4.block32.f32.e2m1.e2m1.f32.ue8m0",
    "kind::mxf4.block32.f32.e2m1.e2m1.f32.ue8m0",
]


def layout(shape, strides):
    """A CuTe layout from (lane, value) to a place in a column-major matrix, as a table."""
    digits = torch.tensor([*itertools.product(*map(range, shape[::-1]))])
    return (digits @ torch.tensor(strides[::-1])).view(-1, 32).T


# Those of SM120_16x8x64_TN_VS in CUTLASS 4.2.0's cute/atom/mma_traits_sm120.hpp, flattened.
A = layout((4, 8, 8, 2, 2), (128, 1, 16, 8, 512))
B = layout((4, 8, 8, 2), (64, 1, 8, 256))
C = layout((4, 8, 2, 2), (32, 1, 16, 8))
SFA = layout((2, 2, 8, 64), (8, 0, 1, 16))
SFB = layout((4, 8, 64), (0, 1, 8))


def multiply(a, b, c, sfa, sfb, form=0, selectors=(0, 0, 0, 0)):
    """Lanes that the selectors leave out hold NaN for scales."""

    def codes(packed, table):
        nibbles = torch.stack([packed & 15, packed >> 4], -1).flatten(1).T.flatten()[table]
        return nibbles[:, ::2] | nibbles[:, 1::2] << 4

    def scales(rows, table, is_chosen):
        spread = rows.repeat_interleave(16, 1).T.flatten()[table][:, ::16]
        return spread.where(is_chosen[:, None], 0xFF)

    place = torch.arange(32) % 4
    registers = [codes(a, A), codes(b, B)]
    registers += (
        scales(sfa, SFA, place // 2 == selectors[1]),
        scales(sfb, SFB, place == selectors[3]),
    )
    registers += [c.T.flatten()[C].contiguous().view(torch.uint8)]
    output, settings = torch.full((32, 4), torch.nan), torch.tensor([form, *selectors])
    emulate(KERNELS / "scaled_mma_probe.cu", torch.cat(registers, 1), settings, output, arch=120)
    return torch.empty(128).index_put((C,), output).view(8, 16).T


def model(a, b, c, sfa, sfb, form=0):
    dtype = torch.float8_e8m0fnu if form else torch.float8_e4m3fn
    mma = sim.MMABlockScale("RTX Blackwell", f"m16n8k64.{FORMS[form]}")
    return mma(a, b.T, c, sfa.view(dtype), sfb.view(dtype).T)


@pytest.mark.parametrize(("thread_a", "thread_b"), [*itertools.product(range(2), range(4))])
def test_every_choice_of_lanes(thread_a, thread_b):
    inputs = operands(16, 8, seed=4 * thread_a + thread_b)
    assert_identical(multiply(*inputs, selectors=(0, thread_a, 0, thread_b)), model(*inputs))


def test_nan_scales_top_bits_and_special_accumulators():
    a, b, c, sfa, sfb = operands(16, 8, scales=(0, 256))
    sfa[3, 1], sfb[5, 0] = 0x7F, 0xFF
    c[7:11] = torch.tensor([[torch.inf], [torch.nan], [1e-44], [3.4e38]])
    assert_identical(multiply(a, b, c, sfa, sfb), model(a, b, c, sfa, sfb))


@pytest.mark.parametrize("form", [1, 2])
def test_two_power_of_two_scales_a_row(form):
    *rest, sfa, sfb = inputs = operands(16, 8, scales=(100, 150))
    found = multiply(*inputs, form, selectors=(2, 1, 0, 2))
    assert_identical(found, model(*rest, sfa[:, 2:], sfb[:, :2], form))


@pytest.mark.parametrize("selectors", [(2, 0, 0, 0), (0, 2, 0, 0), (0, 0, 1, 0), (0, 0, 0, 4)])
def test_an_undefined_selector_faults(selectors):
    with pytest.raises(api.Fault, match="scale selector"):
        multiply(*operands(16, 8), selectors=selectors)
