"""Experts with NVFP4 activations on the GeForce kernel, in the emulator's strict mode."""

import pytest
import torch

import products
from nvfp4_dual_gemm._library import trials
from nvfp4_dual_gemm._library.binaries import QUANTIZED_EXPERTS
from nvfp4_dual_gemm.emulator import library

CONFIGS = ["32x64", "64x64", "128x128"]


@pytest.fixture(params=["experts", pytest.param("ungated_experts", marks=pytest.mark.slow)])
def binary(request):
    return QUANTIZED_EXPERTS[request.param]


def test_these_are_all_the_configs(binary):
    assert library.config_names(binary, arch=120) == [*CONFIGS, "mma8", "mma24"]


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize(
    ("shape", "seed"), [((1, 64, 64), None), ((141, 192, 320), 1), ((5, 1088, 1088), None)], ids=str
)
def test_empty_ragged_and_lopsided_experts(binary, config, shape, seed):
    gpu = products.kernels(120, config, sms=2, seed=seed)
    for trial in trials.trials(binary, shape):
        assert trial.mismatch(gpu, torch.device("cpu")) is None
