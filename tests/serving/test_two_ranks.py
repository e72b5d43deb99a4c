"""Each of vLLM's ways to divide a model, over two processes."""

import checkpoints
import pytest
import torch
from engines import DEVICE, assert_serves_as_loaded
from small_models import EXPERTS

pytestmark = pytest.mark.skipif(
    DEVICE == "cuda" and torch.cuda.device_count() < 2, reason="needs two GPUs, or none"
)

# A rank's share of an expert is 40, and of the shared one 56: both end inside a group of 16.
ODD = EXPERTS | {"moe_intermediate_size": 80, "shared_expert_intermediate_size": 112}


def test_tensor_parallel_shares_that_split_a_group(folder):
    checkpoints.modelopt(folder, "qwen2_moe", head=True, **ODD)
    assert_serves_as_loaded(folder, tensor_parallel_size=2)


@pytest.mark.slow
def test_tensor_parallel_with_a_bias_that_one_rank_adds(folder):
    assert_serves_as_loaded(checkpoints.compressed(folder, "llama"), tensor_parallel_size=2)


@pytest.mark.slow
def test_tensor_parallel_experts_of_compressed_tensors(folder):
    checkpoints.compressed(folder, "qwen3_moe", moe_intermediate_size=80)
    assert_serves_as_loaded(folder, tensor_parallel_size=2)


def test_expert_parallel_with_unequal_shares(folder):
    checkpoints.modelopt(folder, "qwen3_moe", num_experts=5, num_experts_per_tok=5)
    assert_serves_as_loaded(folder, tensor_parallel_size=2, enable_expert_parallel=True)


@pytest.mark.slow
def test_expert_parallel_with_scattered_shares(folder):
    settings = checkpoints.LATENT_ATTENTION | {"n_group": 2, "topk_group": 2}
    options = {"enable_expert_parallel": True, "expert_placement_strategy": "round_robin"}
    checkpoints.ours(folder, "deepseek_v3", **settings)
    assert_serves_as_loaded(folder, tensor_parallel_size=2, **options)


def test_pipeline_parallel(folder):
    assert_serves_as_loaded(checkpoints.ours(folder, "qwen3_moe"), pipeline_parallel_size=2)
