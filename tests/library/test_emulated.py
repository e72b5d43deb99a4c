"""The quantise kernels in the emulator, alone and before a product, against the CPU."""

import pytest
import torch
from library_data import Problem, assert_close, hard_rows, linears, randn, same_bits

import products
from nvfp4_dual_gemm import NVFP4SwiGLU

OPERATORS = torch.ops.nvfp4_dual_gemm

both_dtypes = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
every_arch = pytest.mark.parametrize(
    "arch", [90, 100, *(pytest.param(arch, marks=pytest.mark.slow) for arch in (80, 120))]
)


def rows(dtype, count, k):
    """Groups of every hard kind, in rows with gaps between them."""
    groups = hard_rows(dtype).view(-1, 16)
    chosen = torch.randint(
        len(groups), (count * (k // 16 + 1),), generator=torch.Generator().manual_seed(0)
    )
    x = groups[chosen].view(count, -1)
    x[::7, 5] = torch.nan
    return x[:, :k]


def assert_as_on_a_cpu(operator, arch, *arguments):
    expected = getattr(OPERATORS, operator)(*arguments)
    outputs = getattr(products.kernels(arch), operator)(*arguments)
    for number, (got, right) in enumerate(zip(outputs, expected, strict=True)):
        assert same_bits(got, right), f"the {('codes', 'scales', 'factors')[number]} differ"
    return outputs


@pytest.mark.parametrize("factor", [1.0, 0.37, 1e-42])
@both_dtypes
@every_arch
def test_quantize(factor, dtype, arch):
    x, factor = rows(dtype, 130, 1040), torch.tensor(factor)
    assert_as_on_a_cpu("quantize", arch, x, factor, 1.0)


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
@both_dtypes
@every_arch
def test_quantize_tokens(shape, fixed, dtype, arch):
    x = rows(dtype, *shape)
    x[0, -1] = torch.finfo(dtype).max  # Beyond what a CTA holds, in the longest row.
    factor, other = torch.tensor(fixed) if fixed else (None, None)
    assert_as_on_a_cpu("quantize_tokens", arch, x, factor, other)


@pytest.fixture(params=[(90, "128x128"), (100, "256x128")], ids=["hopper", "blackwell"])
def gpu(request):
    return request.param


def emulated_product(
    gpu, operands, alpha1=None, alpha2=None, value1=1.0, value2=1.0, row_factors=None
):
    factors = alpha1, alpha2, value1, value2, row_factors
    return products.kernels(*gpu, sms=2).gated_gemm(
        *operands, *factors, "silu", None, torch.bfloat16
    )


def emulated_layer(gpu, layer, x):
    (b1, sfb1, alpha1, factor), (b2, sfb2, alpha2, other) = layer.gate_proj(), layer.up_proj()
    a, sfa, row_factors = assert_as_on_a_cpu("quantize_tokens", gpu[0], x, factor, other)
    operands = a, b1, b2, sfa, sfb1, sfb2
    return emulated_product(gpu, operands, alpha1=alpha1, alpha2=alpha2, row_factors=row_factors)


def test_a_loud_token_spoils_no_other(gpu):
    layer, x = NVFP4SwiGLU.from_linears(*linears(128, 256), quantize_input=True), randn(8, 256)
    noise = torch.randint(-(2**15), 2**15, (8, 256), dtype=torch.int16).view(x.dtype)
    quiet, *others = (
        emulated_layer(gpu, layer, torch.stack([x, rows], 1).flatten(0, 1))[::2]
        for rows in (x * 0, x * 0 + 1e6, noise)
    )
    torch.testing.assert_close(quiet, layer(x))
    assert all(same_bits(other, quiet) for other in others)


@pytest.mark.parametrize(("input_scale", "size"), [(1e-42, 1), (1e-37, 0), (1, 0.005)])
def test_a_dead_layer_and_small_activations(input_scale, size, gpu):
    layer = NVFP4SwiGLU.from_linears(*linears(128, 256), input_scale=input_scale)
    x = randn(8, 256) * size
    torch.testing.assert_close(emulated_layer(gpu, layer, x), layer(x), rtol=2**-7, atol=1e-9)


def test_factors_meet_the_sums_before_each_other(gpu):
    problem = Problem(8, 64, 64, "cpu")
    output = emulated_product(gpu, problem.operands, value1=2.0**36, value2=2.0**36)
    assert_close(output * 2.0**-72, problem.expected(2.0**36, 2.0**36) * 2.0**-72)
    problem.operands[0].zero_()
    assert (emulated_product(gpu, problem.operands, value1=1e30, value2=1e30) == 0).all()
