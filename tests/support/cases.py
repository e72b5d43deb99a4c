"""Inputs that break kernels of this kind, with their right results.

Any kernel can be held to them: a case is called with a function of the ten tensors and a device.

    @pytest.mark.parametrize("case", cases.CASES, ids=cases.name_of)
    def test_case(case):
        case(custom_kernel, "cuda")
"""

import math

import pytest
import torch

import reference

VALUES = [sign * x for sign in (1, -1) for x in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]
NAN_SCALE = 0x7F
A, B1, B2 = range(3)
BLOCKED = 6  # Add to A, B1 or B2 for the index of its blocked scales.
C = 9


def scale_byte(value):
    scale = torch.tensor(float(value)).to(torch.float8_e4m3fn)
    assert scale.item() == value
    return scale.view(torch.uint8).item()


class Operands:
    """A, B1 and B2 to be filled in: one byte a code (L, rows, K), one a scale (L, rows, K/16)."""

    def __init__(self, m, n, k, l=1, device="cpu"):
        like = {"dtype": torch.uint8, "device": device}
        self.codes = [torch.zeros(l, rows, k, **like) for rows in (m, n, n)]
        self.scales = [torch.full((l, rows, k // 16), scale_byte(1), **like) for rows in (m, n, n)]

    @classmethod
    def random(cls, m, n, k, l=1, seed=0, device="cpu"):
        """All 16 codes, and scales that spread the sums over about -6..6, where SiLU bends."""
        self = cls(m, n, k, l, device)
        generator = torch.Generator(device).manual_seed(seed)
        for codes, scales in zip(self.codes, self.scales, strict=True):
            codes.random_(0, 16, generator=generator)
            drawn = torch.rand(scales.shape, generator=generator, device=device) / max(k, 1) ** 0.25
            scales.copy_(drawn.to(torch.float8_e4m3fn).view(torch.uint8))
        return self

    def fill(self, operand, value, scale=1, count=None):
        """Sets the first `count` elements of each row, or all, and every scale."""
        self.codes[operand][..., :count] = VALUES.index(value)
        self.scales[operand][:] = scale_byte(scale)
        return self

    def data(self, padding=NAN_SCALE):
        """The ten tensors, with c full of NaN."""
        packed = [codes[..., 0::2] | codes[..., 1::2] << 4 for codes in self.codes]
        return reference.assemble(packed, [scales.clone() for scales in self.scales], padding)


def random_data(m, n, k, l=1, seed=0, device="cpu"):
    return Operands.random(m, n, k, l, seed, device).data()


def replaced(data, index, tensor):
    return (*data[:index], tensor, *data[index + 1 :])


def bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


def relaid(tensor, strides=None, offset=0):
    """A copy with other strides, `offset` elements into a buffer whose other bytes are 0xFF."""
    strides = strides or tensor.stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    buffer = bits(tensor).new_zeros(span + 2 * offset).bitwise_not_()
    return buffer.as_strided(tensor.shape, strides, offset).copy_(bits(tensor)).view(tensor.dtype)


def assert_right(kernel, data):
    """Runs `kernel`, holds c to the reference and returns it."""
    expected = reference.ref_kernel(data)
    kernel(data)
    right, message = reference.compare(data[C], expected)
    assert right, message
    return data[C]


def assert_all(output, value):
    expected = torch.full(output.shape, value, dtype=torch.float32, device=output.device)
    torch.testing.assert_close(output.float(), expected, rtol=1e-3, atol=0)


def smallest_scale_survives(kernel, device):
    operands = Operands(128, 128, 256, device=device).fill(A, 1, 64)
    operands.fill(B1, 0.5, 2**-9).fill(B2, 0.5, 2**-9)
    assert_all(assert_right(kernel, operands.data()), 256)


def _every_code_and_scale(kernel, device, swept):
    """Row r of one operand has scale byte r, and code j as element j. Each sum picks one out."""
    for lift in (2**-6, 16):  # One keeps the largest outputs finite, one the smallest in sight.
        operands = Operands(128, 128, 64, device=device)
        codes, scales = operands.codes, operands.scales
        codes[swept][0, :, :16] = torch.arange(16, device=device)
        scales[swept][0, :127, 0] = torch.arange(127, device=device)
        picker = B2 if swept == A else A
        codes[picker][0, :, :16] = torch.eye(16, device=device).repeat(8, 1) * VALUES.index(1)
        scales[picker][0, :, 0] = scale_byte(lift)
        # The last block makes the other factor: a gate of 32, which SiLU passes, or an up of 1.
        other = B2 if swept == B1 else B1
        codes[A][..., -1] = codes[other][..., -1] = VALUES.index(1)
        scales[other][..., -1] = scale_byte(1 if swept == B1 else 32)
        data = operands.data()
        output = assert_right(kernel, data)
        assert lift > 1 or output.isfinite().all()
        if swept != B1:  # The products have at most 6 significant bits, so nothing may round.
            assert torch.equal(output, reference.ref_kernel(data))


def every_code_and_scale_of_a(kernel, device):
    _every_code_and_scale(kernel, device, A)


def every_code_and_scale_of_b1(kernel, device):
    _every_code_and_scale(kernel, device, B1)


def every_code_and_scale_of_b2(kernel, device):
    _every_code_and_scale(kernel, device, B2)


def gate_beyond_fp16(kernel, device):
    operands = Operands(128, 128, 256, device=device).fill(A, 6).fill(B2, 0.5, 2**-6, count=1)
    assert_all(assert_right(kernel, operands.fill(B1, 6, 16).data()), 6912)
    assert_all(assert_right(kernel, operands.fill(B1, -6, 16).data()), 0)


def negative_tail_of_silu(kernel, device):
    operands = Operands(128, 128, 256, device=device).fill(A, 1)
    operands.fill(B1, -1, count=9).fill(B2, 1, 8)
    assert_all(assert_right(kernel, operands.data()), -9 / (1 + math.exp(9)) * 2048)


def padding_stays_out(kernel, device):
    for m in (1, 8, 33):
        operands = Operands.random(m, 72, 256, device=device)
        first, *others = (assert_right(kernel, operands.data(pad)) for pad in (0x00, 0x7E, 0x7F))
        assert all(torch.equal(bits(first), bits(other)) for other in others)


def nan_scale_stays_in_its_row(kernel, device):
    operands = Operands.random(128, 128, 256, device=device)
    operands.scales[A][0, 5, 3] = NAN_SCALE
    data = replaced(operands.data(), C, torch.zeros(128, 128, 1, dtype=torch.half, device=device))
    nans = assert_right(kernel, data).isnan()
    assert nans[5].all() and nans.sum() == 128


def _ragged_between_guards(kernel, device, m):
    data, guard = random_data(m, 464, 2880, 2, device=device), 8 * 464
    c = relaid(data[C], offset=guard)
    assert_right(kernel, replaced(data, C, c))
    buffer = bits(c).as_strided((c.numel() + 2 * guard,), (1,), 0)
    assert (buffer[:guard] == -1).all() and (buffer[-guard:] == -1).all()


def ragged_127_rows(kernel, device):
    _ragged_between_guards(kernel, device, 127)


def ragged_129_rows(kernel, device):
    _ragged_between_guards(kernel, device, 129)


def ragged_384_rows(kernel, device):
    _ragged_between_guards(kernel, device, 384)


def empty_sizes(kernel, device):
    for m, n, l in ((0, 128, 1), (128, 0, 1), (128, 128, 0)):
        assert assert_right(kernel, random_data(m, n, 256, l, device=device)).shape == (m, n, l)
    assert_all(assert_right(kernel, random_data(33, 72, 0, 2, device=device)), 0)


def gate_and_up_in_one_allocation(kernel, device):
    data = list(random_data(128, 256, 256, 2, device=device))
    for first, rows_dim, to_memory in ((B1, 1, (2, 0, 1)), (BLOCKED + B1, 1, (5, 2, 4, 0, 1, 3))):
        fused = torch.cat([bits(data[i]).permute(to_memory) for i in (first, first + 1)], rows_dim)
        back = [to_memory.index(dim) for dim in range(len(to_memory))]
        halves = fused.chunk(2, rows_dim)
        data[first : first + 2] = [half.permute(back).view(data[first].dtype) for half in halves]
    assert_right(kernel, tuple(data))


def gaps_between_rows_and_batches(kernel, device):
    data = list(random_data(33, 72, 192, 2, device=device))
    for operand, row_stride in ((A, 112), (B1, 128), (B2, 176)):
        data[operand] = relaid(data[operand], (row_stride, 1, 80 * row_stride + 16), offset=16)
        scales = data[BLOCKED + operand]
        strides = (*scales.stride()[:5], scales.stride(5) + row_stride)
        data[BLOCKED + operand] = relaid(scales, strides, offset=16)
    assert_right(kernel, tuple(data))


def batches_that_overlap(kernel, device):
    """B1 holds 240 KiB of codes in 121 KiB of memory, which misleads Blackwell's driver."""
    data = random_data(8, 120, 2048, 2, device=device)
    a_row_apart = data[B1].as_strided(data[B1].shape, (1024, 1, 1024))
    assert_right(kernel, replaced(data, B1, a_row_apart))


def any_stride_on_a_size_of_one(kernel, device):
    def scrambled(t):
        strides = [7 if size == 1 else s for size, s in zip(t.shape, t.stride(), strict=True)]
        return relaid(t, strides)

    assert_right(kernel, tuple(map(scrambled, random_data(1, 8, 64, device=device))))


CASES = [
    smallest_scale_survives,
    every_code_and_scale_of_a,
    every_code_and_scale_of_b1,
    every_code_and_scale_of_b2,
    gate_beyond_fp16,
    negative_tail_of_silu,
    padding_stays_out,
    nan_scale_stays_in_its_row,
    ragged_127_rows,
    ragged_129_rows,
    ragged_384_rows,
    empty_sizes,
    gate_and_up_in_one_allocation,
    gaps_between_rows_and_batches,
    batches_that_overlap,
    any_stride_on_a_size_of_one,
]


def name_of(case):
    return case.__name__


def _changing(index, change):
    return lambda data: replaced(data, index, change(data[index]))


def _sized(m, n, k):
    return lambda data: random_data(m, n, k, device=data[A].device)


def _c_over_a(data):
    c = data[C]
    a = c.permute(2, 0, 1).flatten().view(torch.uint8).as_strided(data[A].shape, data[A].stride())
    return replaced(data, A, a.view(data[A].dtype))


def _contiguous(tensor):
    return bits(tensor).contiguous().view(tensor.dtype)


REFUSED_SHAPE = 130, 136, 128, 2
# By name: what spoils the tensors of that shape, and what the error must then say.
REFUSALS = {
    "k_not_64s": (_sized(8, 8, 96), "a must have K a multiple of 64, but has K = 96"),
    "n_not_8s": (_sized(8, 12, 64), "b1 must have N a multiple of 8, but has N = 12"),
    "m_too_large": (
        _changing(A, lambda t: t[:1].expand(2**31, -1, -1)),
        "a must have M at most 2000000000, but has M = 2147483648",
    ),
    "a_dtype": (_changing(A, bits), "a must have dtype float4_e2m1fn_x2, but has uint8"),
    "a_rank": (_changing(A, lambda t: t[..., 0]), "a must have shape (M, K/2, L), but has (130,"),
    "a_rank_7": (_changing(A, lambda t: t[None, None, None, None]), "(1, 1, 1, 1, 130, 64, ...)"),
    "a_k_strided": (_changing(A, _contiguous), "a must have stride 1 along K, but has 2"),
    "a_misaligned": (_changing(A, lambda t: relaid(t, offset=8)), "a must start at a multiple of"),
    "a_row_stride": (_changing(A, lambda t: relaid(t, (72, 1, 9600))), "a must have a row stride"),
    "a_rows_overlap": (_changing(A, lambda t: t[:1].expand(t.shape)), "a must have a row stride"),
    "b1_other_k": (_changing(B1, lambda t: t[:, :32]), "b1 must have shape (N, K/2, L) = (136, 64"),
    "b1_broadcast": (
        _changing(B1, lambda t: t[..., :1].expand(t.shape)),
        "b1 must have a batch stride that is a multiple of 16 bytes and at least 16, but has 0",
    ),
    "b2_other_n": (_changing(B2, lambda t: t[:128]), "b2 must have shape (N, K/2, L) = (136, 64"),
    "b2_other_l": (_changing(B2, lambda t: t[..., :1]), "b2 must have shape (N, K/2, L) = (136,"),
    "sfa_short": (_changing(6, lambda t: t[:, :, :1]), "sfa_blocked must have shape (32, 4, ceil"),
    "sfa_row_major": (lambda data: replaced(data, 6, data[3]), "sfa_blocked must have shape"),
    "sfb1_dtype": (_changing(7, bits), "sfb1_blocked must have dtype float8_e4m3fn, but has uint8"),
    "sfb1_contiguous": (_changing(7, _contiguous), "sfb1_blocked must lie in memory as (L, rows"),
    "sfb2_short": (_changing(8, lambda t: t[..., :1, :]), "sfb2_blocked must have shape"),
    "sfb2_misaligned": (_changing(8, lambda t: relaid(t, offset=4)), "sfb2_blocked must start at"),
    "c_dtype": (_changing(C, torch.Tensor.float), "c must have dtype float16, but has float32"),
    "c_short": (_changing(C, lambda t: t[:129]), "c must have shape (M, N, L) = (130, 136, 2)"),
    "c_contiguous": (_changing(C, _contiguous), "c must lie in memory as (L, M, N), with strides"),
    "c_misaligned": (_changing(C, lambda t: relaid(t, offset=1)), "c must start at a multiple of"),
    "c_over_a": (_c_over_a, "c must not share memory with an input, but overlaps a"),
}


def assert_refused(kernel, device, name):
    """Holds `kernel` to one of REFUSALS: the error says why, and c is untouched."""
    spoil, words = REFUSALS[name]
    data = spoil(random_data(*REFUSED_SHAPE, device=device))
    before = bits(data[C]).clone()
    with pytest.raises(RuntimeError) as refusal:
        kernel(data)
    assert words in str(refusal.value)
    assert torch.equal(bits(data[C]), before)
