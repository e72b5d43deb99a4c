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
from sm100_tiles import TILES, every_config, every_default

SCHEDULES = [None, 1, 2, 3]  # The latest completion allowed, and three random orders.

every_schedule = pytest.mark.parametrize("seed", SCHEDULES)


def emulated(**options):
    return functools.partial(api.run, **options)


def data_for(config, m, n, k, l=1, seed=0):
    """Gathered tiles take whole blocks of rows and no batches, so they get the nearest shape."""
    if TILES[config].gathers:
        m, l = -(-m // 128) * 128, 1
    return cases.random_data(m, n, k, l, seed=seed)


def test_these_are_all_the_configs_and_every_instruction_is_modelled():
    portable = api.config_names(arch=80)
    assert [name for name in api.config_names() if name not in portable] == list(TILES)
    assert api.unsupported() == []


@every_default
@pytest.mark.parametrize("case", cases.CASES, ids=cases.name_of)
def test_case(case, config):
    def kernel(data):
        m, _, l = data[cases.C].shape
        declines = TILES[config].gathers and (m % 128 or l > 1)
        api.run(data, config=None if declines else config)

    case(kernel, "cpu")


@pytest.mark.parametrize("name", cases.REFUSALS)
def test_refusal(name):
    cases.assert_refused(api.custom_kernel, "cpu", name)


@pytest.mark.parametrize(
    ("config", "m", "l", "words"),
    [
        ("256x96", 128, 1, "one of 256x64, .* but is 256x96"),
        ("192x128", 128, 2, "128, 8, 64, 2, but 192x128 declines"),
        ("192x128", 136, 1, "136, 8, 64, 1, but 192x128 declines"),
    ],
)
def test_a_config_that_cannot_serve_is_refused(config, m, l, words):
    data = cases.random_data(m, 8, 64, l)
    with pytest.raises(RuntimeError, match=words):
        api.run(data, config=config)
    assert data[cases.C].isnan().all()


@every_config
@pytest.mark.parametrize("seed", [None, pytest.param(1, marks=pytest.mark.slow)])
def test_every_k_up_to_a_third_lap_of_the_ring(config, seed):
    """Three tiles in a row, so that the gate's lead starts at every stage and phase."""
    for steps in range(1, 2 * TILES[config].stages + 2):
        k = 256 * steps - 64 * (steps % 4)
        data = data_for(config, 130, 3 * TILES[config].columns, k, seed=steps)
        cases.assert_right(emulated(config=config, seed=seed, sms=2), data)


@every_default
@every_schedule
@pytest.mark.parametrize(("m", "n"), [(520, 328), (700, 200)], ids=["rows_first", "columns_first"])
def test_pairs_that_take_unequal_numbers_of_ragged_tiles(config, seed, m, n):
    data = data_for(config, m, n, 1600, 2)
    cases.assert_right(emulated(config=config, seed=seed, sms=15), data)


@every_default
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
    data = data_for(config, m, n, k, l, seed=seed or 0)
    cases.assert_right(emulated(config=config, seed=seed, sms=sms), data)


@pytest.mark.parametrize("m", range(128, 1024, 128))
def test_gathered_rows_end_in_any_cta(m):
    cases.assert_right(emulated(config="192x128", sms=4), cases.random_data(m, 72, 320))


@pytest.mark.parametrize("m", [128, 384])
def test_no_config_or_schedule_changes_a_bit_when_a_cta_has_no_rows(m):
    outputs = [
        cases.assert_right(emulated(config=config, seed=seed), cases.random_data(m, 128, 256))
        for config in TILES
        for seed in (None, 0, 1)
    ]
    assert all(torch.equal(cases.bits(outputs[0]), cases.bits(other)) for other in outputs)


@every_default
def test_c_between_sectors(config):
    data = data_for(config, 33, 128, 256)
    for offset in (8, 16):  # In elements, so half a sector and a whole one.
        c = cases.relaid(data[cases.C].fill_(torch.nan), offset=offset)
        cases.assert_right(emulated(config=config), cases.replaced(data, cases.C, c))


@every_default
@pytest.mark.parametrize("column", [6, 7])
def test_a_nan_gate_spares_the_column_that_shares_its_reciprocal(config, column):
    operands = cases.Operands.random(128, 64, 256)
    operands.scales[cases.B1][0, column, 0] = cases.NAN_SCALE
    nans = cases.assert_right(emulated(config=config), operands.data()).isnan()
    assert nans[:, column].all() and nans.sum() == 128


@every_default
def test_outputs_past_two_to_the_31_elements(config):
    """Runs only the pair with the last tile, so nearly all of c's pages are never touched."""
    m, n, tile = 131328, 16384, TILES[config]
    small = cases.random_data(128, n, 64)
    a = cases.bits(small[0]).repeat(m // 128, 1, 1).view(small[0].dtype)
    sfa = cases.relaid(small[6].expand(-1, -1, m // 128, -1, -1, -1), small[6].stride())
    c = torch.empty(m, n, 1, dtype=torch.float16)
    corner = c[-16:-8, -tile.columns :].fill_(torch.nan)
    tiles = m // tile.rows * (n // tile.columns)
    data = (a, *small[1:6], sfa, *small[7:9], c)
    api.run(data, config=config, sms=2 * tiles, clusters=[tiles - 1])
    right, message = reference.compare(corner, reference.ref_kernel(small)[-16:-8, -tile.columns :])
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
