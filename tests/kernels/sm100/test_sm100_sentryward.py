"""SentryWard, which shares nothing with our emulator, checks every schedule of one pair.

It gets the PTX, parameters and tensor maps of a launch that the real host code made.
"""

import pytest

import cases
from nvfp4_dual_gemm.emulator import api
from sentry import assert_race_free, verify_launch
from sm100_tiles import TILES, every_config
from sources import edited


def verify(folder, tile, stages, down=1, across=1, csrc=None, ptx=None):
    """Of one pair on `down` by `across` tiles, with 256 of K in each of `stages`."""
    data = cases.random_data(tile.rows * down // 128 * 128, tile.columns * across, 256 * stages)
    report = api.run(data, sms=2, **tile.alone(csrc))
    return verify_launch(folder, report, ptx or api.ptx(**tile.alone(csrc)))


@pytest.mark.parametrize("config", ["256x64", "256x128"])
def test_a_short_ring_wraps_without_a_race(tmp_path, config):
    """Its time grows faster than the number of MMAs, so the ring has two stages and a lead of 1."""
    short = "kSpareBytes / sizeof(Stage),", "2,"
    csrc = edited(tmp_path, "kernels/sm100/tile.cuh", *short)
    tile = TILES[config]._replace(lead=min(TILES[config].lead, 1))
    assert_race_free(verify(tmp_path, tile, stages=3, csrc=csrc))


@pytest.mark.parametrize("config", [pytest.param("256x64", marks=pytest.mark.slow), "192x128"])
def test_a_second_tile_does_not_race_with_the_first(tmp_path, config):
    assert_race_free(verify(tmp_path, TILES[config], stages=1, down=2))


def test_it_notices_a_missing_wait(tmp_path):
    tile = TILES["256x64"]
    faulty = edited(
        tmp_path, "kernels/sm100/output_gated.cuh", "out.wait_for(out.shared.gate_done);", ""
    )
    result = verify(tmp_path, tile, stages=1, ptx=api.ptx(**tile.alone(faulty)))
    assert result["result"] == "potential_race", result["diagnostics"][:3]


@pytest.mark.slow
@every_config
def test_the_whole_ring_wraps_without_a_race(tmp_path, config):
    assert_race_free(verify(tmp_path, TILES[config], stages=TILES[config].stages + 2))


@pytest.mark.slow
def test_it_disputes_reading_the_upper_half_of_a_copy(tmp_path):
    """The MMAs of every second 64-wide tile start two columns into a copy of scales, as CUTLASS's
    do. This release orders a copy only before an MMA that names the copy's first column."""
    (race,) = verify(tmp_path, TILES["256x64"], stages=1, across=2)["races"]
    lines = (tmp_path / "kernel.ptx").read_text().splitlines()
    write, read = (lines[race[side]["location"]["line"] - 1] for side in ("first", "second"))
    assert "tcgen05.cp" in write and "tcgen05.mma" in read
    assert race["region"]["offset"] % 16 == 8
