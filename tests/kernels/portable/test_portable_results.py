"""The portable kernel in the emulator, on NVFP4 activations, as the submission runs it."""

from functools import partial

import pytest
import torch

import cases
from nvfp4_dual_gemm.emulator import api
from sources import edited

CONFIGS = ["mma8", "mma16", "mma24"]
LARGE = [cases.ragged_129_rows, cases.ragged_384_rows, cases.ragged_127_rows]


def kernel(**options):
    return partial(api.run, **{"arch": 80, "sms": 3, **options})


def test_these_are_all_the_configs():
    assert api.config_names(arch=80) == CONFIGS


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[pytest.mark.slow] * (case in LARGE)) for case in cases.CASES],
    ids=cases.name_of,
)
def test_case(case):
    case(kernel(), "cpu")


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize(
    ("shape", "sms"),
    [
        pytest.param((1, 8, 64, 1), 1, id="part_of_a_stage"),
        pytest.param((7, 40, 2240, 1), 5, id="warps_take_unequal_turns"),
        pytest.param((3, 328, 192, 1), 2, id="tiles_straddle_scale_blocks"),
        pytest.param((37, 136, 320, 3), 1, id="a_team_takes_many_tiles"),
        pytest.param((131, 24, 128, 1), 40, id="tokens_in_two_scale_blocks"),
    ],
)
def test_every_config(config, shape, sms):
    cases.assert_right(kernel(config=config, sms=sms), cases.random_data(*shape))


@pytest.mark.slow
@pytest.mark.parametrize("config", CONFIGS)
def test_within_99_kb_of_shared_memory(config):
    cases.assert_right(kernel(config=config, arch=86), cases.random_data(19, 72, 1088))


def test_the_order_of_events_changes_no_bit():
    first, *others = (
        cases.assert_right(kernel(seed=seed), cases.random_data(9, 72, 2048)) for seed in range(3)
    )
    assert all(torch.equal(cases.bits(first), cases.bits(other)) for other in others)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        pytest.param("feed", "cp_async_wait<1>", "cp_async_wait<2>", id="no_wait"),
        pytest.param("feed", "read(); __syncwarp();", "read();", id="early_refill"),
        pytest.param(
            "kernel",
            "if (index + params.teams < order.tiles) ptx::bar_sync(team, 32 * team_warps);",
            "",
            id="sums_overwritten",
        ),
        pytest.param("kernel", "ptx::griddepcontrol_wait();", "", id="reads_too_soon"),
        pytest.param("feed", "own < end_row", "end_row", id="rows_past_n"),
    ],
)
def test_a_broken_kernel_is_caught(tmp_path, file, old, new):
    broken = edited(tmp_path, f"kernels/portable/{file}.cuh", old, new)
    run = kernel(config="mma24", arch=120, sms=1, include=[broken])
    with pytest.raises(api.Fault):
        run(cases.random_data(49, 40, 4096))
