"""Experts with NVFP4 activations in the emulator's strict mode, and the counts of their work."""

import json

import pytest
import torch

import products
from nvfp4_dual_gemm._bench import expert_counts
from nvfp4_dual_gemm._bench.expert_counts import Product
from nvfp4_dual_gemm._commands import main
from nvfp4_dual_gemm._library.binaries import QUANTIZED_EXPERTS
from nvfp4_dual_gemm._library.trials import Draw, RoundingTrial
from nvfp4_dual_gemm.emulator import library

SWAPPED = ["128x256t", "128x512t", "192x256t", "192x512t", "384x256t"]
CPU = torch.device("cpu")

swapped = pytest.mark.parametrize("config", SWAPPED)


def layer(rows, n, k, *, gated=True, dtype=torch.bfloat16, unfixed=(), first=0, absent=0):
    """Expert e has rows[e] tokens, and `absent` more go to another GPU's."""
    draw, count = Draw(QUANTIZED_EXPERTS["experts"]), len(rows)
    ids = torch.arange(count + 1).repeat_interleave(torch.tensor([*rows, absent])) + first
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(1)), None]
    tokens = (draw.tokens(len(ids), k + 8) * draw.factors(1, len(ids), 1)).to(dtype)[:, :k]
    gate = draw.weights(count, n, k) if gated else (None,) * 3
    stacks = *gate, *draw.weights(count, n, k), *draw.weights(count, k, n)
    inputs = [draw.factors(size, count) for size in (0.003, 0.003, 0.02)]
    for factors in inputs:
        factors[list(unfixed)] = 0
    options = (
        first,
        "silu" if gated else "relu2",
        None,
        0,
        inputs[0] if gated else None,
        *inputs[1:],
    )
    routing = ids, draw.factors(1, len(ids), 1)
    return RoundingTrial("quantized_experts", (tokens, *routing, *stacks, *options))


def run(trial, config, arch=100, **options):
    gpu = products.kernels(arch, config, **options)
    assert trial.mismatch(gpu, CPU) is None
    return gpu.reports[0]


@pytest.mark.parametrize("binary", QUANTIZED_EXPERTS.values(), ids=str)
def test_these_are_all_the_configs(binary):
    assert library.config_names(binary) == [*SWAPPED, "mma8", "mma24"]


@swapped
@pytest.mark.parametrize("gated", [True, False], ids=["gated", "ungated"])
def test_empty_ragged_and_lopsided_experts(config, gated):
    dtype = torch.bfloat16 if gated else torch.float16
    trial = layer([0, 401, 1, 0, 33, 130], 128, 320, gated=gated, dtype=dtype, unfixed=[4])
    run(trial, config, sms=6, seed=None if gated else 1)


@pytest.mark.parametrize("config", ["192x256t", "192x512t", "384x256t"])
def test_rings_wrap_in_both_products(config):
    run(layer([3, 0, 40], 1856, 1856), config, sms=4)


@pytest.mark.slow
@swapped
@pytest.mark.parametrize("seed", [None, 1, 2])
def test_every_width_of_mma(config, seed):
    rows = [1, 32, 33, 96, 112, 129, 192, 209, 256, 257, 320, 335, 383, 384]
    run(layer(rows, 192, 576, unfixed=[3, 8]), config, sms=8, seed=seed)


@pytest.mark.parametrize("rows", [[2, 0, 5], [0, 0, 0]], ids=str)
def test_pairs_of_other_gpus_add_nothing(rows):
    run(layer(rows, 64, 64, first=7, absent=9), "128x512t")


@pytest.mark.parametrize("experts", [17, pytest.param(260, marks=pytest.mark.slow)])
def test_many_runs_sorted_or_not(experts):
    run(layer([1 + e % 3 for e in range(experts)], 64, 64, unfixed=[2]), "128x256t", sms=4)


@pytest.mark.parametrize("config", ["mma8", "mma24"])
@pytest.mark.parametrize("arch", [100, pytest.param(80, marks=pytest.mark.slow)])
def test_the_portable_kernel_takes_runs_that_start_anywhere(config, arch):
    run(layer([3, 0, 121, 13], 64, 64, unfixed=[3]), config, arch, sms=2)


def test_a_bad_token_or_an_unused_expert_spoils_no_other():
    trial = layer([5, 0, 6], 64, 64)
    gpu, arguments = products.kernels(100, "128x512t"), trial.arguments
    clean = gpu.quantized_experts(*arguments)
    arguments[0][0] = torch.nan
    for scales in arguments[4:12:3]:
        scales[1] = 0x7F
    spoilt = gpu.quantized_experts(*arguments)
    assert spoilt[0].isnan().all() and clean[1:].any() and torch.equal(spoilt[1:], clean[1:])


@swapped
@pytest.mark.parametrize("rows", [[70, 0, 290, 5], [3] * 16 + [130, 40]], ids=["few", "many"])
def test_the_counts_from_the_plan_are_the_emulators(config, rows):
    n, k, sms = 320, 64, 6
    report = run(layer(rows, n, k), config, sms=sms)
    multiplying = [cta for cta in report.ctas if cta["mma_cycles"]]
    for product in (Product(rows, n, k, gated=True), Product(rows, k, n)):
        work = expert_counts.counted(product, config, sms)
        ctas, multiplying = multiplying[: work.sms], multiplying[work.sms :]
        busiest = [max(cta[key] for cta in ctas) for key in ("smem_fill_bytes", "mma_cycles")]
        assert (*busiest, len({cta["sm"] for cta in ctas})) == work
    assert not multiplying


def test_the_least_is_a_square_of_sums_or_every_row_once():
    square = expert_counts.least(Product([74 * 128], 128, 16))
    assert square.fill_bytes == 128 * 9 and square.mma_cycles == 8
    assert expert_counts.least(Product([1] * 1480, 128, 16)).fill_bytes == 10 * 129 * 9


def test_each_bound_is_within_half_again_of_the_least(capsys):
    assert main(["cost", "--experts", "--json"]) == 0
    ratios = [row["ratio"] for row in json.loads(capsys.readouterr().out)]
    assert len(ratios) == 12 and all(1 < ratio <= 1.5 for ratio in ratios)
