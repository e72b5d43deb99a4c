"""Each operator against float64 on ragged shapes, with guard bytes round its tensors.

The guards are NaN in every format, so a stray read spoils the result and a stray write shows.
"""

import random

import pytest
import torch
from library_data import Experts, Problem, assert_close, nans, randn

from nvfp4_dual_gemm import dual_gemm, gemm

GUARD_BYTES = 4096
FORMATS = [None, torch.float16, torch.bfloat16]


class Guards:
    def __init__(self):
        self.buffers = []

    def __call__(self, t):
        """A copy of `t` between two guards."""
        if t is None:
            return None
        buffer = torch.full((t.nbytes + 2 * GUARD_BYTES,), 0xFF, dtype=torch.uint8, device=t.device)
        self.buffers.append(buffer)
        return buffer[GUARD_BYTES:-GUARD_BYTES].view(t.dtype).view(t.shape).copy_(t)

    def assert_whole(self):
        ends = [end for b in self.buffers for end in (b[:GUARD_BYTES], b[-GUARD_BYTES:])]
        assert (torch.cat(ends) == 0xFF).all()


def check_products(m, n, k, dtype, out_dtype, activation, limit, device):
    guarded, problem = Guards(), Problem(m, n, k, device, seed=m, dtype=dtype)
    problem.operands = [guarded(t) for t in problem.operands]
    first, second = (guarded(nans(m, n, dtype=out_dtype, device=device)) for _ in range(2))
    bias, alpha = randn(n, dtype=out_dtype), guarded(torch.tensor(0.25, device=device))
    gate = {"activation": activation, "limit": limit}
    dual_gemm(*problem.operands, alpha1=0.5, alpha2=alpha, **gate, out_dtype=out_dtype, out=first)
    gemm(
        *problem.single, alpha=alpha, bias=guarded(bias.to(device)), out_dtype=out_dtype, out=second
    )
    assert_close(first, problem.expected(0.5, 0.25, **gate))
    assert_close(second, problem.product() / 4 + bias)
    guarded.assert_whole()


def check_experts(tokens, top, count, k, n, dtype, skewed, device):
    guarded, experts = Guards(), Experts(count, k, n, seed=tokens)
    x, ids, weights = experts.inputs(tokens, top, device, dtype, seed=top)
    if skewed:  # Most go to the first few, and some to none.
        ids = ids * ids * ids // count**2 - (ids % 7 == 6) * count
    module = experts.module(device)._apply(guarded)
    experts.assert_right(module(*map(guarded, (x, ids, weights))), x, ids, weights)
    guarded.assert_whole()


def size(generator, most, multiple=1):
    """Small sizes are as likely as large ones."""
    return multiple * round((most // multiple) ** generator.random())


# A CPU has no tiles for a shape to be ragged against, so it runs only enough to check the checks.
SEEDS = pytest.mark.parametrize(
    ("device", "seed"),
    [("cpu", seed) for seed in range(3)]
    + [pytest.param("cuda", seed, marks=pytest.mark.gpu) for seed in range(90)],
)


@SEEDS
def test_products(device, seed):
    r = random.Random(seed)
    shape = size(r, 1100), size(r, 3000, 8), size(r, 4200, 64)
    gate = r.choice(["silu", "gelu_tanh"]), r.choice([None, 2.0])
    check_products(*shape, FORMATS[seed % 3], r.choice(FORMATS[1:]), *gate, device)


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "dtype"), [(4040, torch.bfloat16), (8072, torch.float16)], ids=str)
def test_products_of_half_a_wave(n, dtype):
    """On Hopper, dual_gemm splits K for the first and gemm for the second, and reorders weights."""
    check_products(250, n, 4160, dtype, dtype, "silu", None, "cuda")


@SEEDS
def test_experts(device, seed):
    r = random.Random(seed)
    shape = size(r, 1500), size(r, 8), size(r, 40), size(r, 832, 64), size(r, 448, 64)
    check_experts(*shape, FORMATS[1 + seed % 2], seed % 3 == 0, device)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_products_on_shapes_that_hypothesis_picks(dtype):
    hypothesis = pytest.importorskip("hypothesis")
    integers = hypothesis.strategies.integers

    @hypothesis.settings(max_examples=60, deadline=None, database=None)
    @hypothesis.given(integers(1, 300), integers(1, 80), integers(1, 20))
    def check(m, n, k):
        check_products(m, 8 * n, 64 * k, dtype, torch.bfloat16, "silu", None, "cuda")

    check()


@pytest.mark.gpu
def test_experts_on_shapes_that_hypothesis_picks():
    hypothesis = pytest.importorskip("hypothesis")
    integers = hypothesis.strategies.integers

    @hypothesis.settings(max_examples=60, deadline=None, database=None)
    @hypothesis.given(
        integers(1, 300), integers(1, 9), integers(1, 20), integers(1, 6), integers(1, 4)
    )
    def check(tokens, top, count, k, n):
        check_experts(tokens, top, count, 64 * k, 64 * n, torch.bfloat16, tokens % 2, "cuda")

    check()
