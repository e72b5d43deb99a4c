"""SentryWard, which shares nothing with our emulator, checks every schedule of one pair.

It gets the PTX, parameters and tensor maps of a launch that the real host code made.
"""

import json
import re
import struct

import pytest

import cases
from nvfp4_dual_gemm.emulator import api
from sm100_tiles import TILES, every_config
from sources import edited

sentryward = pytest.importorskip("sentryward")

MAP_BYTES = 128
MAP_TYPES = {0: "u8", 1: "u16", 5: "s64"}  # By CUtensorMapDataType.
SWIZZLES = {0: "none", 128: "128B"}

# What it cannot take, and what it gets instead. None of these changes an access or a barrier.
REWRITES = [
    # It does not know the hints that let an MMA reuse A.
    (r"\.collector::a::\w+", ""),
    # It takes every lane to be elected unless the predicate's name starts with %.
    (r"\.pred p; elect\.sync _\|p,([^}]*), p;", r".pred %one; elect.sync _|%one,\1, %one;"),
    # It loses track of the TMEM address in a shuffle. An allocation of all 512 columns is at 0.
    (
        r"(ld\.shared\.\w32\s+(%r\d+),[^;]*;[^;]*)shfl\.sync\.idx\.b32\s+(%r\d+)\|%p\d+, \2,[^;]*;",
        r"\1mov.b32 \3, 0;",
    ),
]


def readable(ptx):
    ptx = re.sub(
        r"^\s*\.(loc|file)\s.*\n|^\s*\.section\s+\.debug[^}]*}", "", ptx, flags=re.MULTILINE
    )
    for pattern, replacement in REWRITES:
        ptx, count = re.subn(pattern, replacement, ptx)
        assert count, pattern
    return ptx


def description(report):
    """The launch in SentryWard's input format."""
    (launch,) = report.launches
    parameters = bytes.fromhex(launch["parameters"][0])
    declarations, maps = [], []
    for index, tensor_map in enumerate(report.tensor_maps):
        place = {"offset": parameters.index(bytes.fromhex(tensor_map["encoded"]))}
        place["object"] = f"tensor{index}"
        declarations.append(place | {"type": "tensor_map"})
        maps.append(
            {
                **place,
                "element_type": MAP_TYPES[tensor_map["data_type"]],
                "rank": 3,
                "global_shape": tensor_map["sizes"],
                "global_strides_bytes": tensor_map["strides"],
                "box_shape": tensor_map["box"],
                "element_strides": [1, 1, 1],
                "swizzle": SWIZZLES[tensor_map["swizzle_bytes"]],
                "interleave": "none",
                "oob_fill": "zero",
            }
        )
    scalars = [
        {"offset": offset, "type": "u32", "value": struct.unpack_from("<I", parameters, offset)[0]}
        for offset in range(len(maps) * MAP_BYTES, len(parameters), 4)
    ]
    fields = {"declarations": declarations, "arguments": scalars, "tma_descriptors": maps}
    return {
        "schema": "spverify.kernel-input/v1",
        "entry": launch["kernel"],
        "launch": {
            **{f"{level}_dim": launch[level] for level in ("grid", "block", "cluster")},
            "dynamic_shared_bytes": launch["shared_bytes"],
        },
        **{name: [{"parameter": 0} | item for item in items] for name, items in fields.items()},
    }


def verify(folder, tile, stages, down=1, across=1, csrc=None, ptx=None):
    """Of one pair on `down` by `across` tiles, with 256 of K in each of `stages`."""
    data = cases.random_data(tile.rows * down // 128 * 128, tile.columns * across, 256 * stages)
    report = api.run(data, sms=2, **tile.alone(csrc))
    (folder / "kernel.ptx").write_text(readable(ptx or api.ptx(**tile.alone(csrc))))
    (folder / "input.json").write_text(json.dumps(description(report)))
    return sentryward.verify(
        folder / "kernel.ptx", input=folder / "input.json", timeout_seconds=1800
    )


def assert_race_free(result):
    assert result["result"] == "race_free" and not result["warnings"], result["diagnostics"][:3]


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
