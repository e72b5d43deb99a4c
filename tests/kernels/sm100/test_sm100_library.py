"""The library's epilogues on the Blackwell kernel, in the emulator's strict mode."""

import math

import pytest
import torch

from products import Product

GATED_GEMM, GEMM = Product("gated_gemm", "Nvfp4", 100), Product("gemm", "Nvfp4", 100)
GATED = ["256x64", "256x128", "192x128", "192x256t", "384x128t"]
PLAIN = ["256x128", "256x256", "192x256t", "192x512t", "384x256t"]

gated = pytest.mark.parametrize("config", GATED)
plain = pytest.mark.parametrize("config", PLAIN)
both_types = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@pytest.mark.parametrize(("product", "configs"), [(GATED_GEMM, GATED), (GEMM, PLAIN)], ids=str)
def test_these_are_all_the_tcgen05_configs(product, configs):
    assert [name for name in product.config_names() if not name.startswith("mma")] == configs


@gated
@both_types
@pytest.mark.parametrize(
    "alphas", [(0.01, 0.1), (torch.tensor(-3.0), 2.5), (40.0, torch.tensor(1.0))], ids=str
)
def test_factors_and_output_types(config, dtype, alphas):
    GATED_GEMM.check(128, 136, 512, config=config, dtype=dtype, alphas=alphas)


@gated
@pytest.mark.parametrize(("gelu", "limit"), [(False, math.inf), (True, math.inf), (False, 1.5)])
def test_gates_with_a_factor_for_each_row(config, gelu, limit):
    m = {"192x128": 512, "192x256t": 181, "384x128t": 341}.get(config, 281)
    GATED_GEMM.check(m, 200, 1088, config=config, gelu=gelu, limit=limit, row_factors=True, sms=4)


@plain
@both_types
@pytest.mark.parametrize("seed", [None, 1])
def test_gemm_with_a_bias_and_factors_on_several_tiles_a_pair(config, dtype, seed):
    options = {"bias": True, "row_factors": True, "alphas": (torch.tensor(0.3), 1.0)}
    m = 170 if config.startswith("192") else 300
    GEMM.check(m, 600, 2112, config=config, dtype=dtype, seed=seed, sms=4, **options)


@plain
def test_gemm_with_a_factor_for_each_column(config):
    GEMM.check(9, 328, 320, config=config, alphas=(torch.linspace(-1, 2, 328), 1.0), bias=True)


@plain
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("n", [8, 64, 72, 128, 136, 200, 256, 264])
def test_gemm_ends_in_either_product(config, n, bias):
    GEMM.check(9, n, 320, config=config, bias=bias)
