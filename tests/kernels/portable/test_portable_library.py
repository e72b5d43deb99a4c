"""The portable kernel in the library's instances: 16-bit activations, one product, other gates."""

import pytest
import torch

from products import Product

PRODUCTS = [
    Product("gated_gemm", "Bfloat16", 86),
    Product("gemm", "Float16", 80),
    *(
        pytest.param(Product(*names, 120), marks=pytest.mark.slow)
        for names in [
            ("gated_gemm", "Float16"),
            ("gated_gemm", "Nvfp4"),
            ("gemm", "Bfloat16"),
            ("gemm", "Nvfp4"),
        ]
    ),
]


@pytest.mark.parametrize("product", PRODUCTS, ids=str)
@pytest.mark.parametrize("shape", [(1, 8, 64), (7, 40, 2240), (37, 328, 384)], ids=str)
def test_every_config(product, shape):
    names = [name for name in product.config_names() if name.startswith("mma")]
    assert len(names) == 3
    for config in names:
        product.check(*shape, config=config, sms=2)


@pytest.mark.parametrize("product", PRODUCTS, ids=str)
def test_all_that_an_epilogue_takes(product):
    extras = {"bias": True} if product.name == "gemm" else {"gelu": True, "limit": 2.0}
    alphas = torch.tensor(0.75), 1.25
    product.check(11, 136, 320, alphas=alphas, row_factors=product.tokens == "Nvfp4", **extras)


def test_a_factor_for_each_column():
    PRODUCTS[1].check(11, 136, 320, alphas=(torch.linspace(-1, 2, 136), 1.0), bias=True)


@pytest.mark.parametrize("power", [-90, 90])
def test_bf16_keeps_its_whole_range(power):
    PRODUCTS[0].check(5, 72, 320, magnitude=2.0**power, alphas=(2.0**-power, 2.0**-power))
