"""NVFP4 out of the gate, in the emulator's strict mode."""

import pytest
import torch

import products
from nvfp4_dual_gemm._library import cpu, trials
from nvfp4_dual_gemm._library.binaries import QUANTIZED_GATED_GEMM
from nvfp4_dual_gemm.emulator import library

CONFIGS = ["256x64", "256x128", "192x128", "192x256t", "384x128t"]
# For each, tokens that end inside a strip and inside a block of scales, where it takes those.
ROWS = {"256x64": 281, "256x128": 281, "192x128": 384, "192x256t": 139, "384x128t": 331}


def arguments(m, n, k, dtype=torch.bfloat16, gate=("silu", None), factor=0.002):
    (trial,) = trials.trials(QUANTIZED_GATED_GEMM, (m, n, k))
    return *trial.arguments[:11], *gate, dtype, torch.tensor(factor)


def assert_same_bytes(ours, theirs):
    for got, right in zip(ours, theirs, strict=True):
        assert torch.equal(got.view(torch.uint8), right.view(torch.uint8))


def test_these_are_all_the_configs():
    assert library.config_names(QUANTIZED_GATED_GEMM) == CONFIGS


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize(
    ("dtype", "gate", "factor", "seed"),
    [
        (torch.bfloat16, ("silu", None), 0.002, None),
        (torch.float16, ("gelu_tanh", 1.5), 1e-4, 1),  # Some groups saturate.
        (torch.bfloat16, ("silu", None), 30.0, 2),  # The scales are subnormal.
    ],
    ids=["usual", "saturating", "tiny"],
)
def test_the_bytes_are_those_of_quantising_the_16_bit_result(config, dtype, gate, factor, seed):
    *product, factor = arguments(ROWS[config], 320, 320, dtype, gate, factor)
    product[10][5] = torch.nan  # A row's factor.
    gpu = products.kernels(100, config, sms=2, seed=seed)
    ours = gpu.quantized_gated_gemm(*product, factor)
    assert [len(report.launches) for report in gpu.reports] == [1]
    assert_same_bytes(ours, cpu.quantize_tokens(gpu.gated_gemm(*product), factor, None))


@pytest.mark.parametrize("config", ["256x64", "192x256t"])
@pytest.mark.parametrize("factor", [0.0, -1.0, torch.nan])
def test_no_factor_gives_nan_and_not_a_wrong_number(config, factor):
    gpu = products.kernels(100, config)
    _, scales, factors = gpu.quantized_gated_gemm(*arguments(128, 64, 64, factor=factor))
    assert scales.float().isnan().all() and factors.isnan().all()


def test_another_gpu_takes_two_calls():
    given, gpu = arguments(9, 64, 64), products.kernels(80)
    ours = gpu.quantized_gated_gemm(*given)
    assert len(gpu.reports) == 2
    assert_same_bytes(ours, cpu.quantize_tokens(gpu.gated_gemm(*given[:-1]), given[-1], None))
