"""vLLM without our flag."""

import subprocess
import sys

import checkpoints
import pytest
import torch
from engines import DEVICE, TOLERANCE, distances, error, loaded, served
from vllm.model_executor.kernels.linear import EmulationNvFp4LinearKernel
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import dequantize_to_dtype

STOCK = {"quantization": None}
if DEVICE == "cuda":
    STOCK["kernel_config"] = {"linear_backend": "humming", "moe_backend": "humming"}

REGISTERS = """
import sys
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.plugins import load_general_plugins

before = set(sys.modules)
load_general_plugins()
assert "nvfp4_dual_gemm" in QUANTIZATION_METHODS
assert EngineArgs(sys.argv[1]).create_model_config().quantization == "modelopt_fp4"
print([name for name in set(sys.modules) - before if name.startswith("nvfp4")])
"""


class Decoding(EmulationNvFp4LinearKernel):
    """vLLM has no NVFP4 kernel for a CPU. This one takes the tensors that its others do."""

    def apply_weights(self, layer, x, bias=None):
        tensors = layer.weight, layer.weight_scale, layer.weight_global_scale
        return torch.nn.functional.linear(
            x, dequantize_to_dtype(*tensors, x.dtype, 16, False), bias
        )


@pytest.fixture(autouse=True)
def a_kernel_for_the_cpu(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(
            modelopt, "init_nvfp4_linear_kernel", lambda **_: object.__new__(Decoding)
        )


def test_nothing_but_the_flag_is_imported(folder):
    command = [sys.executable, "-c", REGISTERS, checkpoints.ours(folder, "llama")]
    assert subprocess.check_output(command, text=True).endswith("['nvfp4_dual_gemm_vllm']\n")


@pytest.mark.parametrize("kind", ["llama", pytest.param("qwen3_moe", marks=pytest.mark.gpu)])
def test_it_reads_our_export_and_agrees_with_us(folder, log, kind):
    stock = served(checkpoints.ours(folder, kind), **STOCK)
    assert not log
    assert error(stock, loaded(folder)) < TOLERANCE
    for ours, theirs in zip(served(folder), stock, strict=True):
        assert ours.tokens == theirs.tokens
        assert distances(ours.logits, theirs.logits).max() < TOLERANCE


def test_it_is_wrong_where_merged_layers_have_unequal_factors(folder):
    """So our tests on such checkpoints can fail."""
    assert error(served(checkpoints.modelopt(folder, "llama"), **STOCK), loaded(folder)) > 0.3
