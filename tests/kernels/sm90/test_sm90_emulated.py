"""The Hopper kernel without a GPU: its PTX in the emulator, with wgmma alone done in software.

This checks the decode, the layouts and every barrier. The real wgmma is left to the GPU tests.
"""

import pytest
import torch

import cases
import products
from nvfp4_dual_gemm.emulator import api
from products import SOFTWARE_WGMMA, Product
from sources import edited

NAMES = ("a", "b1", "b2", "sfa_blocked", "sfb1_blocked", "sfb2_blocked", "c")
# The ragged ones take long here, and the ragged tiles below stand in for them.
SHORT_CASES = [case for case in cases.CASES if not cases.name_of(case).startswith("ragged")]


def hopper_configs(names):
    """Those of this kernel, which are named for their tiles."""
    return [name for name in names if name[0].isdigit()]


@pytest.fixture(scope="module")
def configs():
    return hopper_configs(api.config_names(arch=90, include=[SOFTWARE_WGMMA]))


def emulated(config, **options):
    def kernel(data):
        tensors = dict(zip(NAMES, (*data[:3], *data[6:]), strict=True))
        kernel.report = products.call(None, tensors | {"config": config}, 90, **options)

    return kernel


def check(config, shape, **options):
    kernel = emulated(config, **options)
    cases.assert_right(kernel, cases.random_data(*shape))
    return kernel.report


@pytest.mark.parametrize("case", SHORT_CASES, ids=cases.name_of)
def test_case(case):
    case(emulated("64x128", sms=4), "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("case", cases.CASES, ids=cases.name_of)
def test_case_in_every_config(configs, case):
    for config in configs:
        case(emulated(config, sms=6), "cpu")


def test_ragged_tiles_one_after_another_in_every_config(configs):
    """K ends half way through a stage, so each tile finds the slots in other phases."""
    for config in configs:
        check(config, (int(config.split("x")[0]) + 9, 104, 320), sms=2)


@pytest.mark.parametrize("config", ["16x128", "128x96", "128x96/2"])
def test_rings_wrap(config):
    check(config, (9, 40, 2368), seed=1, sms=2)


@pytest.mark.parametrize("options", [{}, {"seed": 1}, {"crowded": True}], ids=str)
@pytest.mark.parametrize(
    ("config", "shape", "sms"),
    [("16x128", (9, 72, 4672), 5), ("16x128", (9, 520, 2880), 2), ("64x128", (9, 520, 4672), 4)],
    ids=["one_tile_over_many", "after_whole_tiles", "between_pairs"],
)
def test_tiles_shared_through_the_workspace(config, shape, sms, options):
    report = check(config, shape, sms=sms, **options)
    # Sums in the workspace are more bytes than c has.
    assert sum(cta["store_bytes"] for cta in report.ctas) > 2 * shape[0] * shape[1]


@pytest.mark.parametrize("k", [64, 384])
def test_a_last_half_is_folded_only_if_it_has_one_step(k):
    check("64x128", (70, 264, k), sms=2, seed=1)


@pytest.mark.parametrize("k", [64, 576])
def test_consumers_take_turns_in_tiles_that_are_folded(k):
    check("96x128", (9, 264, k), sms=2, seed=1)


def test_folded_tiles_before_shared_ones():
    report = check("64x128", (9, 1032, 3136), sms=4)
    assert sum(cta["store_bytes"] for cta in report.ctas) > 2 * 9 * 1032


@pytest.mark.slow
def test_a_fold_that_leaves_the_scales_behind_is_caught(tmp_path):
    csrc = edited(tmp_path, "kernels/sm90/ring.cuh", "across(scales_) >> 8", "across(scales_)")
    with pytest.raises(AssertionError, match="wrong"):
        check("64x128", (9, 8, 64), csrc=csrc, sms=2)


def test_tiles_in_more_than_one_band_and_batch():
    check("16x128", (17 * 16 + 1, 136, 64, 2), sms=7)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [None, 2])
@pytest.mark.parametrize("shape", [(130, 200, 320, 2), (100, 72, 4672)], ids=str)
def test_every_config_at_length(configs, shape, seed):
    for config in configs:
        check(config, shape, seed=seed, sms=6)


def test_a_stage_reloaded_while_in_use_is_caught(tmp_path):
    csrc = edited(tmp_path, "kernels/sm90/loader.cuh", "ring.wait_until_free(at),", "")
    with pytest.raises(api.Fault, match=r"\[(race|mbarrier)\]"):
        check("128x96", (20, 40, 1280), csrc=csrc, sms=2)


@pytest.mark.parametrize("config", ["mma8", "mma16"])
@pytest.mark.parametrize(
    ("shape", "sms"), [((7, 40, 5312), 5), ((3, 328, 192), 1), ((5, 8, 64), 2)], ids=str
)
def test_hoppers_own_instances_of_the_portable_kernel(config, shape, sms):
    check(config, shape, sms=sms, seed=1)


def test_factors_gates_and_bf16_output():
    product = Product("gated_gemm", "Nvfp4", 90)
    alphas = (torch.tensor(0.7), -1.5)
    for config in ("16x128", "128x128/2"):
        product.check(70, 72, 192, config=config, alphas=alphas, row_factors=True, sms=2)
    product.check(70, 72, 192, config="128x128", dtype=torch.bfloat16, gelu=True, sms=2)
    product.check(9, 72, 192, config="16x128", alphas=(3.0, 3.0), limit=2.0, sms=2)


ALL_PRODUCTS = [
    Product(name, form, 90) for name in ("gated_gemm", "gemm") for form in products.DTYPES
]
IN_CI = Product("gemm", "Bfloat16", 90)


@pytest.mark.parametrize(
    "product",
    [pytest.param(u, marks=() if u == IN_CI else pytest.mark.slow) for u in ALL_PRODUCTS],
    ids=str,
)
def test_every_config_of_the_library(product):
    for config in hopper_configs(product.config_names()):
        rows = int(config.split("x")[0]) + 9
        product.check(rows, 200, 320, config=config, alphas=(0.5, 2.0), bias=True, sms=2)
    if product.name == "gemm":
        product.check(
            70, 328, 128, config="64x128", alphas=(torch.linspace(-1, 2, 328), 1.0), sms=2
        )
    product.check(9, 72, 4672, config="16x128", sms=5, seed=1)


def test_weights_reordered_in_a_ring_that_wraps():
    IN_CI.check(70, 136, 2368, config="128x128/2", sms=2, seed=1)


def test_waiting_for_a_later_cta_hangs_only_on_a_crowded_gpu(tmp_path):
    backwards = "worker = (gridDim.x - 1 - blockIdx.x) /"
    csrc = edited(tmp_path / "a", "kernels/sm90/tile.cuh", "worker = blockIdx.x /", backwards)
    csrc = edited(tmp_path, "kernels/sm90/exchange.cuh", "- workers_back", "+ workers_back", csrc)
    check("16x128", (9, 72, 4672), csrc=csrc, sms=5)
    with pytest.raises(api.Fault, match="deadlock"):
        check("16x128", (9, 72, 4672), csrc=csrc, sms=5, crowded=True)
