"""A whole expert layer in the emulator, from the router's choices to the sum, against float64."""

import math

import pytest
import torch

import cases
import products
import reference
from nvfp4_dual_gemm.emulator import api
from sources import edited


def projection(experts, rows, k, seed):
    """The operator's arguments for one projection, and its values as (experts, rows, k)."""
    data = cases.random_data(1, rows, k, experts, seed)
    codes, scales = (cases.bits(data[i]).permute(2, 0, 1) for i in (cases.B1, 3 + cases.B1))
    blocked = cases.bits(data[cases.BLOCKED + cases.B1]).permute(5, 2, 4, 0, 1, 3)
    factors = torch.rand(experts, generator=torch.Generator().manual_seed(seed)) + 0.5
    values = torch.stack([reference.decode(*pair) for pair in zip(codes, scales, strict=True)])
    return (codes, blocked.flatten(1), factors), values * factors[:, None, None]


def check(ids, experts, n=64, k=64, *, dtype=torch.bfloat16, weights=None, gated=True, **options):
    """Runs the layer on random tokens and weights, holds it to float64 and returns its output."""
    generator = torch.Generator().manual_seed(ids.numel())
    tokens, top = ids.shape
    x = (torch.randn(tokens, k + 8, generator=generator) / k**0.25).to(dtype)[:, :k]
    weights = torch.rand(tokens, top, generator=generator) if weights is None else weights
    launches = options.pop("launches", None)
    first, limit = options.pop("first_expert", 0), options.pop("limit", math.inf)
    stacks, values = [], {}
    for seed, (name, *shape) in enumerate([("gate", n, k), ("up", n, k), ("down", k, n)]):
        tensors, values[name] = projection(experts, *shape, seed)
        stacks += tensors if gated or name != "gate" else [None] * 3
    settings = (
        first,
        *(("silu", limit) if gated else ("relu2", None)),
        options.pop("all_experts", 0),
    )
    gpu = products.kernels(**{"arch": 80, "sms": 4, **options})
    out = gpu.experts(x, ids, weights, *stacks, *settings)
    assert launches in (None, len(gpu.reports[-1].launches))

    expected = torch.zeros(tokens, k, dtype=torch.float64)
    for expert in range(experts):
        rows, slots = (ids == first + expert).nonzero().unbind(1)
        gate, up = (x[rows].double() @ values[name][expert].T for name in ("gate", "up"))
        hidden = torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
        hidden = hidden if gated else up.relu().square()
        down = hidden.to(dtype).double() @ values["down"][expert].T
        expected.index_add_(0, rows, weights[rows, slots, None].double() * down)
    # One rounding of the output, and now and then a hidden value that rounds the other way.
    eps = torch.finfo(dtype).eps
    slack = eps / 2 * expected.square().mean(1, keepdim=True).sqrt()
    assert ((out.double() - expected).abs() <= eps / 2 * expected.abs() + slack).all()
    return out


def routed(tokens, top, experts):
    scores = torch.rand(tokens, experts, generator=torch.Generator().manual_seed(tokens))
    return scores.topk(top).indices


@pytest.mark.parametrize("config", ["mma8", "mma16", "mma24"])
def test_every_config(config):
    assert check(routed(53, 2, 3), 3, n=192, k=320, config=config).any()


@pytest.mark.parametrize("config", ["tall64", "tall128"])
def test_the_tall_kernels_configs(config):
    ids = routed(141, 2, 5)
    ids[:, 0], ids[ids == 2] = 1, -1
    assert check(ids, 5, n=192, k=320, config=config, sms=1).any()


@pytest.mark.parametrize("config", ["16x128", "80x128"])
def test_hoppers_configs(config):
    ids = routed(101, 2, 4)
    ids[ids == 2] = -1
    assert check(ids, 4, n=192, k=320, config=config, arch=90).any()


@pytest.mark.parametrize(
    ("tokens", "sms", "launches"),
    [(1, 4, 2), (5, 4, 2), (5, 2, 3), (11, 4, 3), (12, 4, 4)],
    ids=["one", "pairwise", "too_large_for_pairwise", "most_unsorted", "fewest_sorted"],
)
def test_most_experts_are_empty(tokens, sms, launches):
    assert check(routed(tokens, 3, 70), 70, n=128, k=576, sms=sms, launches=launches).any()


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("arch", [80, 90])
def test_pairwise_with_ragged_units_and_stages(arch, gated):
    ids = routed(2, 3, 24)
    ids[1, 1] = -1
    assert check(ids, 24, n=320, k=320, gated=gated, arch=arch, sms=3, launches=2).any()


def test_pairwise_with_more_ctas_than_sms():
    ids = routed(4, 4, 64)
    ids[:3, 1] = 2
    assert check(ids, 8, n=128, k=320, all_experts=64, sms=1, launches=2).any()


@pytest.mark.parametrize(("top", "launches"), [(256, 2), (257, 3)])
def test_the_most_pairs_that_one_cta_adds_up(top, launches):
    ids = torch.full((1, top), -1)
    ids[0, ::64] = ids[0, -1] = 1
    assert check(ids, 2, all_experts=512, launches=launches).any()


WAIT, RELEASE = "ptx::griddepcontrol_wait();", "ptx::griddepcontrol_launch_dependents();"
TOKEN = "token = feed.load_token(queue);"
TOO_SOON = {
    "pairwise_down_starts": (1, "pairwise/kernel", f"else {{ {WAIT}", f"else {{ {RELEASE} {WAIT}"),
    "pairwise_down_reads": (1, "pairwise/kernel", f"{WAIT} {TOKEN}", f"{TOKEN} {WAIT}"),
    "up_starts": (9, "experts/route", f"{WAIT} {RELEASE}", f"{RELEASE} {WAIT}"),
    "sum_reads": (9, "experts/sum", f"if (kEarly) {{ {WAIT}", "if (kEarly) {"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "file", "old", "new"), TOO_SOON.values(), ids=TOO_SOON)
def test_a_launch_that_reads_too_soon_is_caught(tmp_path, tokens, file, old, new):
    broken = edited(tmp_path, f"kernels/{file}.cuh", old, new)
    with pytest.raises(api.Fault, match=r"griddepcontrol\.wait"):
        check(routed(tokens, 2, 4), 4, arch=90, config="mma8" * (tokens > 1), include=[broken])


@pytest.mark.parametrize(("tokens", "launches"), [(5, 3), (9, 4)], ids=["unsorted", "sorted"])
def test_dependent_launches_read_early_only_what_is_final(tokens, launches):
    options = {"config": "mma8"} if launches == 4 else {}
    ids = routed(tokens, 3, 70)
    assert check(ids, 70, n=128, k=576, arch=90, sms=2, launches=launches, **options).any()


def test_one_expert_takes_every_token_and_some_twice():
    assert check(torch.full((35, 2), 4), 6).any()


def test_a_warp_of_the_routing_places_more_than_32_pairs():
    ids = routed(1830, 9, 300).int()
    assert check(ids, 3, config="mma24").any()


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("absent", [-1, 3, 8, 2**32 + 5, -(2**63)])
def test_an_id_out_of_range_adds_nothing(absent, tokens):
    ids, weights = routed(tokens, 3, 4) + 4, torch.full((tokens, 3), 0.5)
    ids[::2, 1] = ids[3:4] = absent
    weights[ids == absent] = torch.nan
    out = check(ids, 4, first_expert=4, weights=weights)
    assert out[0].any() and not out[3:4].any()


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("arch", [80, 90])
def test_no_expert_is_here(arch, tokens):
    config = "mma8" * (tokens > 1)
    assert not check(torch.full((tokens, 2), -1), 4, arch=arch, config=config).any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_weights_of_16_bits_and_a_clamp(dtype):
    weights = torch.linspace(-1, 1, 12).view(6, 2).to(dtype)
    assert check(routed(6, 2, 4), 4, weights=weights, limit=0.5).any()


def test_the_most_experts():
    ids = routed(40, 2, 4096)
    ids[0, 0] = 4095
    assert check(ids, 4096).any()
    with pytest.raises(RuntimeError, match="up must have at most 4096 experts, but has 4097"):
        check(routed(1, 2, 4097), 4097)


@pytest.mark.parametrize(("tokens", "config"), [(1, ""), (53, "mma8"), (53, "mma24")])
def test_a_squared_relu_and_no_gate(tokens, config):
    assert check(routed(tokens, 2, 3), 3, n=192, k=320, gated=False, config=config).any()


@pytest.mark.parametrize("tokens", [1, 3, 40], ids=["one", "unsorted", "sorted"])
@pytest.mark.parametrize("all_come_here", [False, True])
def test_a_share_of_the_experts_whatever_share_of_the_pairs(tokens, all_come_here):
    ids = routed(tokens, 4, 8) + 8 if all_come_here else routed(tokens, 4, 64)
    ids[0, 0] = 9
    assert check(ids, 8, n=128, first_expert=8, all_experts=64).any()


@pytest.mark.slow
def test_fp16():
    assert check(routed(11, 2, 4), 4, n=128, k=192, dtype=torch.float16).any()


def test_the_order_of_events_changes_no_bit():
    first, second = (check(routed(20, 2, 5), 5, k=512, seed=seed) for seed in range(2))
    assert torch.equal(first, second)
