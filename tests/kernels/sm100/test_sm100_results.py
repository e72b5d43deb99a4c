"""The Blackwell kernel's PTX, run in the emulator's strict mode, against the reference."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cases
import reference
from nvfp4_dual_gemm._bench import shapes
from nvfp4_dual_gemm.emulator import api

STAGES = {"256x64": 7, "256x128": 5}
SCHEDULES = [None, 1, 2, 3]  # The latest completion allowed, and three random orders.

every_config = pytest.mark.parametrize("config", STAGES)
every_schedule = pytest.mark.parametrize("seed", SCHEDULES)


def emulated(**options):
    return functools.partial(api.run, **options)


def test_these_are_all_the_configs_and_every_instruction_is_modelled():
    assert api.config_names() == list(STAGES)
    assert api.unsupported() == []


@every_config
@pytest.mark.parametrize("case", cases.CASES, ids=cases.name_of)
def test_case(case, config):
    case(emulated(config=config), "cpu")


@pytest.mark.parametrize("name", cases.REFUSALS)
def test_refusal(name):
    cases.assert_refused(api.custom_kernel, "cpu", name)


def test_an_unknown_config_is_refused():
    data = cases.random_data(8, 8, 64)
    with pytest.raises(RuntimeError, match="one of 256x64, 256x128, but is 256x96"):
        api.run(data, config="256x96")
    assert data[cases.C].isnan().all()


@every_config
@pytest.mark.parametrize("seed", SCHEDULES[:2])
def test_every_k_up_to_a_third_lap_of_the_ring(config, seed):
    """Three tiles in a row, so that the gate's lead starts at every stage and phase."""
    for steps in range(1, 2 * STAGES[config] + 2):
        k = 256 * steps - 64 * (steps % 4)
        data = cases.random_data(130, 64, k, 3, seed=steps)
        cases.assert_right(emulated(config=config, seed=seed, sms=2), data)


@every_config
@every_schedule
@pytest.mark.parametrize(("m", "n"), [(520, 328), (700, 200)], ids=["rows_first", "columns_first"])
def test_pairs_that_take_unequal_numbers_of_ragged_tiles(config, seed, m, n):
    data = cases.random_data(m, n, 1600, 2)
    cases.assert_right(emulated(config=config, seed=seed, sms=15), data)


@every_config
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    m=st.integers(1, 600),
    n=st.integers(1, 50).map(lambda n: 8 * n),
    k=st.integers(1, 48).map(lambda k: 64 * k),
    l=st.integers(1, 3),
    sms=st.sampled_from([2, 4, 7, 148]),
    seed=st.none() | st.integers(0, 1000),
)
def test_any_shape(config, m, n, k, l, sms, seed):
    data = cases.random_data(m, n, k, l, seed=seed or 0)
    cases.assert_right(emulated(config=config, seed=seed, sms=sms), data)


@pytest.mark.parametrize("m", [128, 384])
def test_no_config_or_schedule_changes_a_bit_when_a_cta_has_no_rows(m):
    outputs = [
        cases.assert_right(emulated(config=config, seed=seed), cases.random_data(m, 128, 256))
        for config in STAGES
        for seed in (None, *range(4))
    ]
    assert all(torch.equal(cases.bits(outputs[0]), cases.bits(other)) for other in outputs)


@every_config
def test_c_between_sectors(config):
    data = cases.random_data(33, 128, 256)
    for offset in (8, 16):  # In elements, so half a sector and a whole one.
        c = cases.relaid(data[cases.C].fill_(torch.nan), offset=offset)
        cases.assert_right(emulated(config=config), cases.replaced(data, cases.C, c))


@every_config
@pytest.mark.parametrize("column", [6, 7])
def test_a_nan_gate_spares_the_column_that_shares_its_reciprocal(config, column):
    operands = cases.Operands.random(16, 64, 256)
    operands.scales[cases.B1][0, column, 0] = cases.NAN_SCALE
    nans = cases.assert_right(emulated(config=config), operands.data()).isnan()
    assert nans[:, column].all() and nans.sum() == 16


def expected_with_factors(data, alpha1, alpha2):
    """In float64, as (M, N)."""
    a, b1, b2 = (
        reference.decode(cases.bits(data[i])[..., 0], cases.bits(data[i + 3])[..., 0])
        for i in range(3)
    )
    return torch.nn.functional.silu(alpha1 * a @ b1.T) * (alpha2 * a @ b2.T)


@every_config
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("given_as", [float, torch.tensor], ids=["floats", "tensors"])
@pytest.mark.parametrize(("alpha1", "alpha2"), [(0.01, 0.1), (0.1, 0.01), (-3.0, 2.5), (40.0, 1.0)])
def test_factors_and_output_types(config, dtype, given_as, alpha1, alpha2):
    data = cases.random_data(130, 136, 512)
    c = torch.full_like(data[cases.C], torch.nan, dtype=dtype)
    factors = {"alpha1": given_as(alpha1), "alpha2": given_as(alpha2)}
    api.run(cases.replaced(data, cases.C, c), config=config, **factors)

    # One rounding to the output type, however far down SiLU's tail, and 1e-4 for the fp32 steps.
    limits = torch.finfo(dtype)
    torch.testing.assert_close(
        c[..., 0].double(),
        expected_with_factors(data, alpha1, alpha2),
        rtol=limits.eps / 2 + 1e-4,
        atol=max(limits.smallest_normal * limits.eps, 1e-30),
    )


@every_config
def test_outputs_past_two_to_the_31_elements(config):
    """Runs only the pair with the last tile, so nearly all of c's pages are never touched."""
    m, n, width = 131200, 16384, int(config.split("x")[1])
    small = cases.random_data(128, n, 64)
    a = cases.bits(small[0]).repeat(m // 128, 1, 1).view(small[0].dtype)
    sfa = cases.relaid(small[6].expand(-1, -1, m // 128, -1, -1, -1), small[6].stride())
    c = torch.empty(m, n, 1, dtype=torch.float16)
    corner = c[-128:, -width:].fill_(torch.nan)
    tiles = -(-m // 256) * (n // width)
    data = (a, *small[1:6], sfa, *small[7:9], c)
    api.run(data, config=config, sms=2 * tiles, clusters=[tiles - 1])
    right, message = reference.compare(corner, reference.ref_kernel(small)[:, -width:])
    assert right, message


def assert_contest_shape(shape):
    data = reference.generate_input(shape.m, shape.n, shape.k, 1, shapes.SEED)
    data = tuple(tensor.cpu() for tensor in data)
    data[cases.C].fill_(torch.nan)
    cases.assert_right(api.custom_kernel, data)


@pytest.mark.parametrize("shape", [s for s in shapes.TESTED if s.m * s.n < 2**19], ids=str)
def test_small_contest_shape(shape):
    assert_contest_shape(shape)


@pytest.mark.slow
@pytest.mark.parametrize("shape", shapes.TESTED + shapes.RANKED, ids=str)
def test_contest_shape(shape):
    assert_contest_shape(shape)
