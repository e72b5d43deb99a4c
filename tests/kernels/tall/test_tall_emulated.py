"""The tall kernel in the emulator. Its experts are with the portable kernel's."""

import pytest
import torch

from nvfp4_dual_gemm.emulator import api
from products import Product
from sources import edited

GATED_GEMM, GEMM = Product("gated_gemm", "Bfloat16", 86), Product("gemm", "Float16", 80)

every_config = pytest.mark.parametrize("config", ["tall64", "tall128"])


@every_config
@pytest.mark.parametrize("m", [1, 32, 33, 65, 97, 130])
def test_every_height(config, m):
    GATED_GEMM.check(m, 72, 192, config=config, gelu=True, limit=2.0, alphas=(0.75, 1.25))


@every_config
@pytest.mark.parametrize(("k", "seed"), [(64, None), (128, 1), (448, 2)])
def test_a_cta_takes_many_tiles(config, k, seed):
    alphas = torch.linspace(-1, 2, 264), 1.0
    GEMM.check(140, 264, k, config=config, alphas=alphas, bias=True, sms=1, seed=seed)


@every_config
@pytest.mark.parametrize("n", [8, 64, 72, 128, 136, 256])
def test_gemm_ends_on_either_side(config, n):
    GEMM.check(9, n, 64, config=config, bias=True)


@pytest.mark.parametrize("power", [-90, 90])
def test_bf16_keeps_its_whole_range(power):
    alphas = 2.0**-power, 2.0**-power
    GATED_GEMM.check(5, 72, 320, config="tall64", magnitude=2.0**power, alphas=alphas)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        pytest.param("feed", "__syncthreads();", "", id="no_barrier"),
        pytest.param("kernel", "ptx::griddepcontrol_wait();", "", id="reads_too_soon"),
        pytest.param("feed", "p.output.n - 2", "~0u", id="rows_past_n"),
        pytest.param("feed", "p.k - 32", "~0u", id="weights_past_k"),
    ],
)
def test_a_broken_kernel_is_caught(tmp_path, file, old, new):
    broken = edited(tmp_path, f"kernels/tall/{file}.cuh", old, new)
    with pytest.raises(api.Fault):
        Product("gemm", "Float16", 120).check(40, 40, 320, config="tall64", csrc=broken)
