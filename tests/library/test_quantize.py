"""quantize. CPU tensors are held to torchao's bytes, and the kernel to the CPU's."""

import pytest
import torch
from library_data import bits, decode, randn, same_bits, unblock

from nvfp4_dual_gemm import quantize

dynamic_scale = torch.ops.nvfp4_dual_gemm._dynamic_scale

GLOBAL_SCALES = [None, 1.0, 0.37, 3.5 / 2688, 1e-6, 517.3]
TIES = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0]


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=str)
def dtype(request):
    return request.param


def hard_rows(dtype):
    """Rows of 208, so 13 groups: neither rows nor groups fill their last block."""
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    every = every[~every.isnan()].float()
    leaders = every[every >= 0][:, None]
    generator = torch.Generator().manual_seed(0)
    scales = torch.arange(1, 127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()[:, None]
    ties = torch.tensor(TIES + [-tie for tie in TIES])
    groups = [
        every[torch.randperm(len(every), generator=generator)],  # Infinities and subnormals too.
        leaders
        * torch.rand(len(leaders), 16, generator=generator).index_fill(1, torch.tensor(3), 1),
        *(scales * ties * global_scale for global_scale in GLOBAL_SCALES[1:]),
        torch.tensor([0.0, -0.0] * 16),
        randn(300, 208).float(),
    ]
    flat = torch.cat([g.flatten()[: g.numel() // 16 * 16] for g in groups]).to(dtype)
    return flat[: len(flat) // 208 * 208].view(-1, 208).nan_to_num(0, torch.inf, -torch.inf)


def tensor_or_none(value, device="cpu"):
    return None if value is None else torch.tensor(value, device=device)


def assert_same(got, expected):
    assert same_bits(got[1], expected[1]), "the scales differ"
    assert same_bits(got[0], expected[0]), "the codes differ"


@pytest.mark.parametrize("global_scale", GLOBAL_SCALES)
def test_bytes_are_torchaos(global_scale, dtype, device):
    torchao = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = hard_rows(dtype)
    expected = torchao.NVFP4Tensor.to_nvfp4(
        x.float(), per_tensor_scale=tensor_or_none(global_scale), is_swizzled_scales=True
    )
    expected = expected.qdata.view(torch.uint8), expected.scale.flatten()
    assert_same(quantize(x.to(device), global_scale), expected)
    assert_same(quantize(x.to(device), tensor_or_none(global_scale, device)), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("global_scale", [*GLOBAL_SCALES, 1e-30, 1e-37, 1e-42, 3e38])
def test_kernel_equals_the_cpu(global_scale, dtype):
    x = hard_rows(dtype)
    x[::7, 21] = torch.nan
    assert_same(quantize(x.cuda(), global_scale), quantize(x, global_scale))


def test_ties_go_to_even_codes_and_large_values_saturate(dtype, device):
    x = torch.tensor([TIES + [-tie for tie in TIES], [torch.inf, -6e4, 448] + [0] * 13])
    codes, scales = quantize(x.to(device, dtype))
    rounded = [0, 1, 1, 2, 2, 4, 4, 6]
    expected = [rounded + [-value for value in rounded], [2688, -2688, 448] + [0] * 13]
    assert decode(codes, unblock(scales, 2, 1)).tolist() == expected


@pytest.mark.parametrize("shape", [(1, 16), (33, 576), (129, 80), (0, 64), (8, 0)], ids=str)
def test_padding_is_zero_and_values_are_near(shape, dtype, device):
    x = randn(*shape, dtype=dtype)
    litter = [torch.full((size,), 0x7F, dtype=torch.uint8, device=device) for size in (512, 8192)]
    del litter  # The allocator hands this memory out again.
    codes, scales = quantize(x.to(device), 0.01)
    assert bits(scales).count_nonzero() == x.numel() // 16
    row_major = unblock(scales, shape[0], shape[1] // 16)
    half_widest_step = 0.01 * row_major.double().repeat_interleave(16, 1)
    assert ((0.01 * decode(codes, row_major) - x).abs() <= half_widest_step * 1.001).all()


def test_a_nan_marks_its_group_and_no_other(dtype, device):
    x = randn(8, 64, dtype=dtype).to(device)
    codes, scales = quantize(x)
    x[5, 20] = torch.nan
    codes[5, 8:16], scales.view(torch.uint8)[5 * 16 + 1] = 0, 0x7F
    assert_same(quantize(x), (codes, scales))


@pytest.mark.parametrize("bad", [0.0, -1.0, torch.inf, torch.nan])
def test_an_unusable_global_scale_is_refused_or_makes_every_scale_nan(bad, device):
    x = randn(8, 64).to(device)
    x[0] = 0
    with pytest.raises(RuntimeError, match="global_scale must be positive and finite"):
        quantize(x, bad)
    factor = torch.tensor(1.0, device=device)
    # The next call gets this one's memory, so NaNs left there by other tests cannot pass for its.
    assert not unblock(quantize(x, factor)[1], 8, 4).float().isnan().any()
    _, scales = quantize(x, factor.fill_(bad))
    assert unblock(scales, 8, 4).float().isnan().all()


@pytest.mark.parametrize(
    "part",
    [
        lambda t: t[:, 8:72],
        lambda t: t[:, 1:65],
        lambda t: t[:, :128:2],
        lambda t: t.T[:, :64],
        lambda t: t.view(-1)[: 40 * 68].view(40, 68)[:, :64],
        lambda t: t[:1, :64].expand(5, 64),
    ],
    ids=["gaps", "misaligned", "strided", "transposed", "odd_row_stride", "broadcast"],
)
def test_any_memory_layout(part, device):
    x = randn(70, 136)
    expected = quantize(part(x).contiguous())
    assert expected[0].any()
    assert_same(quantize(part(x.to(device))), expected)


@pytest.mark.parametrize(
    ("x", "global_scale", "words"),
    [
        (torch.ones(2, 16), None, "x must have dtype float16 or bfloat16, but has float32"),
        (randn(2, 2, 16), None, "x must have shape (rows, K), but has (2, 2, 16)"),
        (randn(2, 24), None, "x must have K a multiple of 16, but has K = 24"),
        (randn(2, 16), torch.ones(2), "global_scale must have one element"),
        (randn(2, 16), torch.ones(1).int(), "global_scale must have dtype float32"),
    ],
)
def test_refusal(x, global_scale, words, device):
    with pytest.raises(RuntimeError) as refusal:
        quantize(x.to(device), None if global_scale is None else global_scale.to(device))
    assert words in str(refusal.value)


@pytest.mark.parametrize("where", [(0, 0), (299, 207), (130, 17)], ids=str)
def test_dynamic_scale_comes_from_the_largest_finite_value(where, dtype, device):
    x = randn(300, 208, dtype=dtype)
    x[where], x[7, 1], x[7, 2], x[200, 3] = -77, torch.nan, torch.inf, -torch.inf
    assert same_bits(dynamic_scale(x.to(device)), torch.tensor(77.0) / 2688)
    assert dynamic_scale(torch.zeros_like(x, device=device)) > 0


def test_opcheck(device):
    x, library = randn(33, 80).to(device), torch.ops.nvfp4_dual_gemm
    reports = [
        torch.library.opcheck(library.quantize.default, (x, torch.ones(1, device=device), 0.5)),
        torch.library.opcheck(library._dynamic_scale.default, (x,)),
    ]
    assert {verdict for report in reports for verdict in report.values()} == {"SUCCESS"}


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    x = torch.zeros(2**18 + 128, 2**14 + 64, dtype=torch.bfloat16, device="cuda")
    x[-128:] = tail = randn(128, x.shape[1]).cuda()
    (codes, scales), expected = quantize(x), quantize(tail)
    assert_same((codes[-128:], scales[-len(expected[1]) :]), expected)
    assert dynamic_scale(x) == dynamic_scale(tail)
    assert_same(expected, quantize(tail.cpu()))
    assert dynamic_scale(x) > 0
