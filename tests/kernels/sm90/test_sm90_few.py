"""Hopper's kernel for few tokens, in the emulator and on a GPU.

A cut is written as its variant: a hexadecimal digit each for its panels, ways and splits.
"""

import itertools

import pytest
import torch

from nvfp4_dual_gemm import gemm, quantize
from nvfp4_dual_gemm._library import cpu
from nvfp4_dual_gemm.emulator import api
from products import Product
from sources import edited

HEIGHTS = {1: 7, 8: 7, 16: 7, 32: 5, 48: 4, 64: 4}  # With the most consumers of each.


class Few(Product):
    """The map of the tokens steps by token and then by 64 of K, so its strides shrink.

    The driver's documentation has them grow. An H200 takes either, as the GPU tests show.
    """

    def run(self, arguments, config=None, **options):
        return super().run(arguments, config, also=["stride-order"], **options)


GEMM, GATED = Few("gemm", "Bfloat16", 90), Few("gated_gemm", "Float16", 90)
IS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
ON_A_GPU = pytest.mark.gpu, pytest.mark.skipif(not IS_HOPPER, reason="needs Hopper")
REAL = [
    pytest.param(Product(name, tokens, None), marks=ON_A_GPU)
    for name in ("gemm", "gated_gemm")
    for tokens in ("Bfloat16", "Float16")
]
every_product = pytest.mark.parametrize("product", [GEMM, GATED, *REAL], ids=str)
bfloat16_gemms = pytest.mark.parametrize("product", [GEMM, REAL[0]], ids=str)


def test_every_config_has_a_height():
    assert [name for name in GEMM.config_names() if "few" in name] == [f"few{h}" for h in HEIGHTS]


@every_product
@pytest.mark.parametrize("height", HEIGHTS)
def test_ragged_in_every_direction(product, height):
    """The cut is the kernel's own choice. N ends inside a block, and K inside a stage."""
    options = {"alphas": (torch.tensor(0.5), -2.0), "bias": True, "limit": 3.0, "gelu": True}
    product.check(max(height - 5, 1), 160, 832, config=f"few{height}", sms=6, **options)


@every_product
@pytest.mark.parametrize(
    ("m", "height", "k", "cut"),
    [
        (1, 1, 4672, 0x121),  # The ring wraps.
        (1, 1, 1344, 0x712),  # Some panels lie past N.
        (2, 8, 64, 0x141),  # Three ways have no stage.
        (7, 8, 2112, 0x228),
        (16, 16, 2624, 0x132),
        (9, 16, 1344, 0x315),
        (12, 16, 1344, 0x611),
        (17, 32, 2368, 0x221),  # From here on, sums overwrite the ring.
        (41, 48, 1600, 0x413),
        (64, 64, 3136, 0x132),
    ],
    ids=lambda x: f"{x:x}" if x > 0x110 and x % 64 else None,
)
def test_cut(product, m, height, k, cut):
    product.check(m, 96, k, config=f"few{height}", variant=cut, bias=True, seed=cut, sms=8)


@pytest.mark.parametrize("product", REAL, ids=str)
@pytest.mark.parametrize("height", HEIGHTS)
def test_every_cut(product, height):
    cuts = itertools.product(range(1, 8), range(1, 5), (1, 2, 3, 4, 5, 8))
    ran = 0
    for panels, ways, splits in cuts:
        if 2 <= panels * ways <= HEIGHTS[height]:
            cut = panels << 8 | ways << 4 | splits
            try:
                product.check(height, 288, 2624, config=f"few{height}", variant=cut)
                ran += 1
            except RuntimeError as error:
                assert "cut that fits" in str(error)
    assert ran > 20


@bfloat16_gemms
@pytest.mark.parametrize("m", [1, 11])
def test_a_factor_for_each_column_and_an_output_of_the_other_type(product, m):
    alphas = torch.linspace(-1, 2, 224), 1.0
    config = "few1" if m == 1 else "few16"
    product.check(m, 224, 320, config=config, alphas=alphas, bias=True, dtype=torch.float16)


def one_token(product, x, **options):
    """The kernel's product with weights whose first column is zero, and the CPU's."""
    weights = torch.randn(64, x.numel(), generator=torch.Generator().manual_seed(0))
    weights[:, 0] = 0
    codes, scales = quantize(weights.bfloat16(), 0.01)
    arguments = x.bfloat16()[None], codes, None, scales, None, 1.0, None, None, torch.bfloat16
    c = torch.full((1, 64), 123.0, dtype=torch.bfloat16)
    return product.run((*arguments, c), "few1", **options), cpu.gemm(*arguments)


@bfloat16_gemms
@pytest.mark.parametrize(
    ("first", "others"), [(0, 1e-30), (0, 1e30), (3e38, 1e6), (1e20, 1e-6), (0, 0)], ids=str
)
def test_one_token_keeps_the_range_of_bf16(product, first, others):
    """It is raised by a power of two for each stage. A loud value must not drown its neighbours."""
    x = torch.randn(576, generator=torch.Generator().manual_seed(1)) * others
    x[0], x[256:512] = first, x[256:512] * 8
    got, expected = one_token(product, x)
    torch.testing.assert_close(got, expected, rtol=2**-7, atol=others * 0.01)


@bfloat16_gemms
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_one_token_that_is_not_finite(product, value):
    x = torch.ones(320)
    x[77] = value
    got, expected = one_token(product, x)
    assert not expected.isfinite().any()
    torch.testing.assert_close(got, expected, equal_nan=True)


@pytest.mark.parametrize("shape", [(2, 64, 64), (1, 72, 64)], ids=["two_tokens", "ragged_quarter"])
def test_it_declines(shape):
    with pytest.raises(RuntimeError, match="few1 declines"):
        GEMM.check(*shape, config="few1")


def test_a_crowded_gpu():
    GEMM.check(5, 256, 1088, config="few8", variant=0x124, sms=4, crowded=True)


def test_faults_are_caught(tmp_path):
    """One build has all three, and each cut meets only one."""
    csrc = edited(
        tmp_path / "a", "kernels/sm90_few/exchange.cuh", "ptx::mbarrier_wait(arrived_, 0);", ""
    )
    wait = "ptx::mbarrier_wait(shared_address(&cta.barriers.free[slot]), phase ^ 1);"
    csrc = edited(tmp_path / "b", "kernels/sm90_few/loader.cuh", wait, "", csrc)
    csrc = edited(
        tmp_path,
        "kernels/sm90_few/exchange.cuh",
        "if (Tile::kSumsOverwriteRing)",
        "if (false)",
        csrc,
    )
    GEMM.check(32, 128, 256, config="few32", variant=0x211, csrc=csrc)
    for k, cut in (512, 0x212), (2560, 0x211), (512, 0x121):
        with pytest.raises(api.Fault, match=r"\[(race|mbarrier|uninitialised)"):
            GEMM.check(32, 128, k, config="few32", variant=cut, csrc=csrc)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("one_token", "ptx::mbarrier_wait(shared_address(&cta.barriers.free[slot]), phase ^ 1);"),
        ("one_token", "vectors[i + lane] = {};"),
        ("exchange", "ptx::bar_sync(meeting, 32 * cta_.cut.ways);"),
    ],
    ids=["slot_in_use", "no_zeros", "ways_do_not_meet"],
)
def test_faults_with_one_token_are_caught(tmp_path, file, line):
    csrc = edited(tmp_path, f"kernels/sm90_few/{file}.cuh", line, ";")
    with pytest.raises(api.Fault, match=r"\[(race|mbarrier|uninitialised)"):
        GEMM.check(1, 128, 4608, config="few1", variant=0x121, csrc=csrc)


@pytest.mark.gpu
def test_a_first_call_while_a_graph_is_captured():
    """Choosing a cut asks the driver how many clusters fit."""
    codes, scales = quantize(torch.randn(1184, 4160, dtype=torch.bfloat16, device="cuda"), 0.01)
    x = torch.randn(13, 4160, dtype=torch.bfloat16, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = gemm(x, codes, None, scales, alpha=1e-4)
    y.fill_(torch.nan)
    graph.replay()
    expected = gemm(x.cpu(), codes.cpu(), None, scales.cpu(), alpha=1e-4)
    torch.testing.assert_close(y.cpu(), expected, rtol=2**-7, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16, 64])
def test_operands_that_the_launch_before_wrote(m):
    """Our quantiser lets its dependents start early, and gets the same memory each time."""
    weights = torch.randn(2, 4096, 4096, dtype=torch.bfloat16, device="cuda")
    x = torch.randn(m, 4096, dtype=torch.bfloat16, device="cuda")

    def step(index, pause=lambda: None):
        codes, scales = quantize(weights[index % 2], 0.01)
        pause()
        y = gemm(x, codes, None, scales, alpha=1e-4)
        pause()
        return gemm(y, codes, None, scales, alpha=1e-4)

    expected = [step(index, torch.cuda.synchronize) for index in range(2)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [step(index) for index in range(40)]
    rival = torch.cuda.Stream()
    for turn in range(20):
        with torch.cuda.stream(rival):  # From the second turn on, it has the GPU in part.
            for _ in range(turn):
                weights[0, :512] @ weights[1]
        torch._foreach_mul_(outputs, torch.nan)
        graph.replay()
        assert all(torch.equal(y, expected[index % 2]) for index, y in enumerate(outputs))
    assert not torch.equal(*expected)
