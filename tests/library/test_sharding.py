"""Shards of each layer, in two gloo processes on loopback."""

import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from library_data import Experts, randn, random_matrix
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

from nvfp4_dual_gemm import NVFP4Linear, NVFP4SwiGLU

WIDTH = 464  # Rank 1 starts inside a block of 128 scale rows, so its scales must be laid out anew.


def check_linear(mesh, rank):
    linear, x = torch.nn.Linear(384, 2 * WIDTH), randn(3, 11, 384, dtype=torch.float16)
    for options in ({"quantize_input": False}, {"input_scale": 0.002}):
        whole = NVFP4Linear.from_linear(linear, **options)
        columns, rows = whole.shard(mesh), whole.shard(mesh, "rows")
        compiled = torch.compile(rows, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(columns(x), whole(x).chunk(2, -1)[rank])
        for layer in (rows, compiled):
            torch.testing.assert_close(layer(x.chunk(2, -1)[rank]), whole(x), rtol=0, atol=3e-3)
    with pytest.raises(ValueError, match="must get a multiple of 16 rows, but K = 48"):
        NVFP4Linear(48, 8).shard(mesh, "rows")
    with pytest.raises(ValueError, match="the module must be whole"):
        rows.shard(mesh)


def check_padded_merged_linear(mesh, rank):
    (codes, scales), x, bias = random_matrix(26, 96, 0), randn(7, 96).half(), randn(26).half()
    tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": torch.tensor([0.1, 0.3])}
    whole = NVFP4Linear.from_tensors(tensors, parts=(7, 19))
    torch.testing.assert_close(whole.shard(mesh)(x), whole(x).chunk(2, -1)[rank])
    total = whole.shard(mesh, "rows")(x.chunk(2, -1)[rank], bias)
    torch.testing.assert_close(total, whole(x, bias), rtol=0, atol=8e-3)


def check_experts(mesh):
    experts = Experts(count=6)
    shard, (x, ids, weights) = experts.module().shard(mesh), experts.inputs(20, 3)
    ids[0] = torch.tensor([-1, 6, 2])
    assert shard.gate_proj.weight.untyped_storage().nbytes() == 3 * 64 * 96
    experts.assert_right(shard(x, ids, weights), x, ids, weights)
    with pytest.raises(ValueError, match="must get the same number of experts, but E = 5"):
        Experts().module().shard(mesh)


def run_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    timeout = timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    gate, up = (torch.nn.Linear(192, 2 * WIDTH, bias=False) for _ in range(2))
    down = torch.nn.Linear(2 * WIDTH, 192, bias=False)
    x = randn(3, 11, 192)

    for input_scale in (None, 0.002):
        whole = NVFP4SwiGLU.from_linears(gate, up, input_scale=input_scale, quantize_input=True)
        expected, part = whole(x).float(), whole.shard(mesh)(x).float()
        parts = [torch.empty_like(part) for _ in range(2)]
        dist.all_gather(parts, part)
        assert part.shape == (3, 11, WIDTH) and part.any()
        torch.testing.assert_close(torch.cat(parts, -1), expected, rtol=2**-7, atol=1e-6)

    summed = down(torch.cat(parts, -1))
    torch.testing.assert_close(parallelize_module(down, mesh, RowwiseParallel())(part), summed)

    narrow = torch.nn.Linear(192, 25, bias=False)
    with pytest.raises(ValueError, match="2 ranks must get the same number of columns, but N = 25"):
        NVFP4SwiGLU.from_linears(narrow, narrow).shard(mesh)
    with pytest.raises(ValueError, match="mesh must be 1-D"):
        whole.shard(init_device_mesh("cpu", (1, 2)))
    check_linear(mesh, rank)
    check_padded_merged_linear(mesh, rank)
    check_experts(mesh)
    dist.destroy_process_group()


def test_two_shards_make_the_whole(tmp_path):
    torch.multiprocessing.spawn(run_rank, args=(tmp_path / "store",), nprocs=2)
