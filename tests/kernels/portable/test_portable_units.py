"""The portable kernel in the library's instances: 16-bit activations, one product, other gates."""

import pytest
import torch

from units import Unit

UNITS = [
    Unit("dual_gemm", "Bfloat16", 86),
    Unit("gemm", "Float16", 80),
    *(
        pytest.param(Unit(*names, 120), marks=pytest.mark.slow)
        for names in [
            ("dual_gemm", "Float16"),
            ("dual_gemm", "Nvfp4"),
            ("gemm", "Bfloat16"),
            ("gemm", "Nvfp4"),
        ]
    ),
]


@pytest.mark.parametrize("unit", UNITS, ids=str)
@pytest.mark.parametrize("shape", [(1, 8, 64), (7, 40, 2240), (37, 328, 384)], ids=str)
def test_every_config(unit, shape):
    names = unit.config_names()
    assert len(names) == 3
    for config in names:
        unit.check(*shape, config=config, sms=2)


@pytest.mark.parametrize("unit", UNITS, ids=str)
def test_all_that_an_epilogue_takes(unit):
    extras = {"bias": True} if unit.name == "gemm" else {"gelu": True, "limit": 2.0}
    alphas = torch.tensor(0.75), 1.25
    unit.check(11, 136, 320, alphas=alphas, row_factors=unit.activations == "Nvfp4", **extras)


@pytest.mark.parametrize("power", [-90, 90])
def test_bf16_keeps_its_whole_range(power):
    UNITS[0].check(5, 72, 320, magnitude=2.0**power, alphas=(2.0**-power, 2.0**-power))
