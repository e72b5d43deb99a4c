"""quantize and its kin. CPU tensors are held to torchao's bytes, and the kernels to the CPU's."""

import pytest
import torch
from library_data import (
    GLOBAL_SCALES,
    TIES,
    as_quantised,
    bits,
    decode,
    hard_rows,
    randn,
    random_matrix,
    same_bits,
    unblock,
)

from nvfp4_dual_gemm import dequantize, quantize, to_blocked

quantize_tokens = torch.ops.nvfp4_dual_gemm.quantize_tokens


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=str)
def dtype(request):
    return request.param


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


@pytest.mark.parametrize("factor", [None, 0.003])
def test_tokens_are_rounded_under_their_own_factor_or_the_larger_fixed_one(factor, dtype, device):
    x = randn(33, 208, dtype=dtype) * 2.0 ** torch.arange(-20, 13)[:, None].to(dtype)
    fixed = [tensor_or_none(value, device) for value in (factor and factor / 2, factor)]
    codes, scales, factors = quantize_tokens(x.to(device), *fixed)
    values = dequantize(codes, scales, dtype=torch.float64) * factors[:, None]
    torch.testing.assert_close(values.cpu(), as_quantised(x, factor), rtol=1e-7, atol=0)


def test_a_tokens_factor_comes_from_its_largest_finite_value(dtype, device):
    x = randn(3, 208, dtype=dtype)
    x[0, 207], x[0, 1], x[0, 2], x[1], x[2] = -77, torch.nan, torch.inf, 0, -torch.inf
    factors = quantize_tokens(x.to(device), None, None)[2]
    assert factors.tolist() == [torch.tensor(77.0) / 2688, 2**-110, 2**-110]


@pytest.mark.gpu
@pytest.mark.parametrize("fixed", [None, 0.0, 1e-42, 0.37, 3e38])
@pytest.mark.parametrize("k", [16, 208, 4160, 17408, 70000])
def test_token_kernel_equals_the_cpu(k, fixed, dtype):
    values = hard_rows(dtype).flatten()
    values[::1009] = torch.nan
    x = values[: len(values) // k * k].view(-1, k)[-3000:]
    for rows in (x, x[:1]):
        got = quantize_tokens(rows.cuda(), None, tensor_or_none(fixed, "cuda"))
        assert all(map(same_bits, got, quantize_tokens(rows, None, tensor_or_none(fixed))))


def test_the_global_scale_may_be_any_float(dtype, device):
    x = randn(8, 64, dtype=dtype).to(device)
    factor = x.abs().max() / (6 * 448)
    assert_same(quantize(x, factor), quantize(x, factor.item()))
    assert (dequantize(*quantize(x, factor), factor) - x).norm() < 0.11 * x.float().norm()


@pytest.mark.parametrize("shape", [(1, 16), (129, 80), (0, 64)], ids=str)
def test_dequantize_is_exact(shape, device):
    codes, scales = random_matrix(*shape, seed=0)
    operand = codes.to(device).view(torch.float4_e2m1fn_x2), to_blocked(scales.to(device))
    assert same_bits(dequantize(*operand), decode(codes, scales).float())
    assert same_bits(dequantize(*operand, 4, dtype=torch.half), decode(codes, scales).half() * 4)


def test_dequantize_refuses_by_name():
    codes, scales = random_matrix(128, 64, seed=0)
    with pytest.raises(RuntimeError, match="scales must be blocked"):
        dequantize(codes, scales)
    with pytest.raises(RuntimeError, match="codes must have dtype"):
        dequantize(codes.int(), to_blocked(scales))
    with pytest.raises(RuntimeError, match="dtype must be a float of 16 bits or more"):
        dequantize(codes, to_blocked(scales), dtype=torch.int32)


def test_opcheck(device):
    x, library = randn(33, 80).to(device), torch.ops.nvfp4_dual_gemm
    reports = [
        torch.library.opcheck(library.quantize.default, (x, torch.ones(1, device=device), 0.5)),
        torch.library.opcheck(library.quantize_tokens.default, (x, None, None)),
    ]
    assert {verdict for report in reports for verdict in report.values()} == {"SUCCESS"}


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    x = torch.zeros(2**18 + 128, 2**14 + 64, dtype=torch.bfloat16, device="cuda")
    x[-128:] = tail = randn(128, x.shape[1]).cuda()
    (codes, scales), expected = quantize(x), quantize(tail)
    assert_same((codes[-128:], scales[-len(expected[1]) :]), expected)
    assert_same(expected, quantize(tail.cpu()))
    whole, expected = quantize_tokens(x, None, None), quantize_tokens(tail.cpu(), None, None)
    assert all(same_bits(t[-len(end) :], end) for t, end in zip(whole, expected, strict=True))
