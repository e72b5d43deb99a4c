"""One tcgen05.mma or mma.sync, run as PTX, must match the mmasim package to the bit."""

import functools

import pytest
import torch
import warp_mma_probe
from probing import KERNELS, emulate

sim = pytest.importorskip("mmasim.nv_ptx.sim")

SHARED_BYTES, COLUMNS, B_OFFSET = 49152, 288, 16384
SCALES_A, SCALES_B, OPERAND_A = 256, 264, 272
BLOCK_16, BLOCK_32, A_IN_TMEM, A_COPIED_TO_TMEM = range(4)


def place_matrix(shared, offset, codes, swizzle):
    """Lays out rows of 32 bytes as the manual describes, and returns their descriptor."""
    row, byte = torch.meshgrid(torch.arange(len(codes)), torch.arange(32), indexing="ij")
    if swizzle:
        leading, group = 0, 8 * swizzle
        address = row * swizzle + byte
        address ^= (address // 128 % (swizzle // 16)) * 16
    else:
        leading, group = 128, 256
        address = row // 8 * group + byte // 16 * leading + row % 8 * 16 + byte % 16
    shared[offset + address] = codes
    mode = {0: 0, 128: 2, 64: 4, 32: 6}[swizzle]
    bits = offset // 16 | leading // 16 << 16 | group // 16 << 32 | 1 << 46 | mode << 61
    return bits - (bits >> 63 << 64)


def place_scales(tmem, column, cells):
    for row, cell in enumerate(cells):
        tmem[row % 32 :: 32, column + row // 32] = cell


def multiply(a, b, d, sfa, sfb, *, ctas=1, form=BLOCK_16, swizzle=128, adds=True, shape_bits=0):
    """Takes packed codes, the accumulator, and four scale bytes a row. Returns D."""
    (m, n), rows = d.shape, len(a) // ctas
    folds = 128 // rows  # With 64 rows in a CTA, the upper lanes hold the later columns.
    columns = n // folds
    shared = torch.zeros(ctas, SHARED_BYTES, dtype=torch.uint8)
    tmem = torch.zeros(ctas, 128, COLUMNS, dtype=torch.int32)
    for cta in range(ctas):
        own_a = a.chunk(ctas)[cta]
        a_descriptor = place_matrix(shared[cta], 0, own_a, swizzle)
        b_descriptor = place_matrix(shared[cta], B_OFFSET, b.chunk(ctas)[cta], swizzle)
        tmem[cta, :, :columns] = torch.cat(d.chunk(ctas)[cta].chunk(folds, 1)).view(torch.int32)
        place_scales(tmem[cta], SCALES_A, sfa.chunk(ctas)[cta].view(torch.int32))
        for lanes, scales in zip(tmem[cta].chunk(folds), sfb.chunk(folds), strict=True):
            place_scales(lanes, SCALES_B, scales.view(torch.int32))
        if form == A_IN_TMEM:
            tmem[cta, :, OPERAND_A : OPERAND_A + 8] = own_a.view(torch.int32)
            shared[cta, :B_OFFSET] = 0

    shape = 1 << 7 | 1 << 10 | n // 8 << 17 | m // 128 << 27 | shape_bits
    settings = torch.tensor([ctas, form, a_descriptor, b_descriptor, shape, adds])
    image = torch.cat([shared, tmem.view(torch.uint8).flatten(1)], 1)
    output = torch.full(tmem.shape, torch.nan)
    emulate(KERNELS / "mma_probe.cu", image, settings, output)
    return torch.cat([torch.cat(cta[:, :columns].chunk(folds), 1) for cta in output])


def model(a, b, d, sfa, sfb, scale_type="ue4m3"):
    block = 64 // sfa.shape[1]
    name = f"m128n{len(b)}k64.kind::mxf4nvf4.block{block}.f32.e2m1.e2m1.{scale_type}"
    mma = sim.TCGen05MMABlockScale("Blackwell", name)
    dtype = {"ue4m3": torch.float8_e4m3fn, "ue8m0": torch.float8_e8m0fnu}[scale_type]
    halves = zip(a.split(128), d.split(128), sfa.view(dtype).split(128), strict=True)
    return torch.cat([mma(x, b.T, old, scales, sfb.view(dtype).T) for x, old, scales in halves])


def operands(m, n, scales=(0, 127), seed=0):
    """All codes, some groups all zero, and accumulators both tiny and huge."""
    generator = torch.Generator().manual_seed(seed)

    def draw(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator)

    a, b = (draw(0, 256, rows, 4, 8) * (draw(0, 4, rows, 4, 1) > 0) for rows in (m, n))
    d = torch.randn(m, n, generator=generator) * 2.0 ** draw(-40, 40, m, n) * draw(0, 3, m, n)
    sfa, sfb = (draw(*scales, rows, 4).to(torch.uint8) for rows in (m, n))
    return a.flatten(1).to(torch.uint8), b.flatten(1).to(torch.uint8), d, sfa, sfb


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("m", "n", "options"),
    [
        (128, 128, {}),
        (128, 256, {"swizzle": 64}),
        (128, 8, {"swizzle": 32}),
        (128, 200, {"swizzle": 0}),
        (256, 64, {"ctas": 2}),
        (256, 256, {"ctas": 2}),
        (128, 128, {"ctas": 2}),
        (128, 64, {"form": A_IN_TMEM}),
        (256, 64, {"form": A_COPIED_TO_TMEM, "ctas": 2}),
    ],
    ids=str,
)
def test_shapes_and_layouts(m, n, options):
    inputs = operands(m, n, seed=n)
    assert_identical(multiply(*inputs, **options), model(*inputs))


def test_the_data_tells_the_model_from_exact_arithmetic():
    a, b, d, sfa, sfb = inputs = operands(128, 128)
    alone = model(a, b, torch.zeros_like(d), sfa, sfb)
    assert not torch.equal((alone.double() + d).float(), model(*inputs))
    assert_identical(multiply(*inputs, adds=False), alone)


def test_nan_scales_top_bits_and_special_accumulators():
    a, b, d, sfa, sfb = operands(128, 64, scales=(0, 256))
    sfa[3, 1], sfb[5, 0] = 0x7F, 0xFF
    d[7:11] = torch.tensor([[torch.inf], [torch.nan], [1e-44], [3.4e38]])
    a[9] = 0
    assert_identical(multiply(a, b, d, sfa, sfb), model(a, b, d, sfa, sfb))


@pytest.mark.parametrize("bit", [13, 14])
def test_negation(bit):
    a, *rest = operands(128, 64)
    assert_identical(multiply(a, *rest, shape_bits=1 << bit), model(a ^ 0x88, *rest))


def test_power_of_two_scales():
    a, b, d, sfa, sfb = inputs = operands(128, 64, scales=(100, 150))
    assert_identical(multiply(*inputs, shape_bits=1 << 23), model(*inputs, "ue8m0"))
    upper_half_of_b = 1 << 23 | 2 << 4
    assert_identical(
        multiply(*inputs, form=BLOCK_32, shape_bits=upper_half_of_b),
        model(a, b, d, sfa[:, :2], sfb[:, 2:], "ue8m0"),
    )


@pytest.mark.parametrize(("arch", "gpu"), [(80, "Ampere"), (100, "Blackwell")])
@pytest.mark.parametrize("form", ["k16_f16", "k16_bf16", "k8_f16", "k8_bf16"])
def test_mma_sync(form, arch, gpu):
    k, dtype = warp_mma_probe.FORMS[form]
    name = form.partition("_")[2]
    model = sim.MMA(gpu, f"m16n8k{k}.f32.{name}.{name}.f32")
    for kind in warp_mma_probe.KINDS:
        a, b, c = warp_mma_probe.operands(dtype, kind)
        expected = model.dpa(*torch.broadcast_tensors(a[:, :, None, :k], b[:, None, :, :k]), c)
        found = warp_mma_probe.multiply(functools.partial(emulate, arch=arch), form, kind)
        found = found.view(torch.float32)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
