"""SentryWard, which shares nothing with our emulator, checks every schedule of one pair.

It gets the PTX, parameters and tensor maps of a launch that the real host code made.
"""

import json
import re
import struct

import pytest

import cases
from nvfp4_dual_gemm.emulator import api
from sources import edited

sentryward = pytest.importorskip("sentryward")

MAP_BYTES = 128
MAP_TYPES = {0: "u8", 5: "s64"}  # By CUtensorMapDataType.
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


def description(report, c):
    """The launch in SentryWard's input format."""
    (launch,) = report.launches
    parameters = bytes.fromhex(launch["parameters"][0])
    c_offset = parameters.index(struct.pack("<Q", c.data_ptr()))
    declarations = [{"offset": c_offset, "type": "pointer", "space": "global", "object": "c"}]
    maps = []
    for index, tensor_map in enumerate(report.tensor_maps):
        place = {"offset": parameters.index(bytes.fromhex(tensor_map["encoded"]))}
        place["object"] = f"input{index}"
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
        if offset not in (c_offset, c_offset + 4)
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


def verify(folder, width, steps, tiles=(1, 1), csrc=None, ptx=None):
    """`tiles` counts them along N and along the batches."""
    data = cases.random_data(256, width * tiles[0], 256 * steps, tiles[1])
    report = api.run(data, config=f"256x{width}", csrc=csrc, sms=2)
    (folder / "kernel.ptx").write_text(readable(ptx or api.ptx(csrc=csrc)))
    (folder / "input.json").write_text(json.dumps(description(report, data[cases.C])))
    return sentryward.verify(
        folder / "kernel.ptx", input=folder / "input.json", timeout_seconds=1800
    )


def assert_race_free(result):
    assert result["result"] == "race_free" and not result["warnings"], result["diagnostics"][:3]


@pytest.fixture(scope="module")
def two_stages(tmp_path_factory):
    """Its time grows faster than the number of MMAs. Three K steps wrap this ring."""
    edit = (
        "sm100/tile.cuh",
        "kStages = std::min<int>((kSharedCapacityBytes - kBarrierBytes) / sizeof(Stage),",
        "kStages = std::min(2,",
    )
    return edited(tmp_path_factory.mktemp("two_stages"), *edit)


@pytest.mark.parametrize("width", [64, 128])
def test_a_short_ring_wraps_without_a_race(tmp_path, two_stages, width):
    assert_race_free(verify(tmp_path, width, steps=3, csrc=two_stages))


def test_a_second_tile_does_not_race_with_the_first(tmp_path):
    assert_race_free(verify(tmp_path, 64, steps=1, tiles=(1, 2)))


def test_it_notices_a_missing_wait(tmp_path):
    faulty = edited(tmp_path, "sm100/output.cuh", "wait_for_sums(shared.up_done, round % 2);", "")
    result = verify(tmp_path, 64, steps=1, ptx=api.ptx(csrc=faulty))
    assert result["result"] == "potential_race", result["diagnostics"][:3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "steps", "tiles"), [(64, 9, (1, 1)), (128, 7, (1, 1)), (128, 3, (2, 1))]
)
def test_the_whole_ring_wraps_without_a_race(tmp_path, width, steps, tiles):
    assert_race_free(verify(tmp_path, width, steps, tiles))


@pytest.mark.slow
def test_it_disputes_reading_the_upper_half_of_a_copy(tmp_path):
    """The MMAs of every second 64-wide tile start two columns into a copy of scales, as CUTLASS's
    do. This release orders a copy only before an MMA that names the copy's first column."""
    (race,) = verify(tmp_path, 64, steps=1, tiles=(2, 1))["races"]
    lines = (tmp_path / "kernel.ptx").read_text().splitlines()
    write, read = (lines[race[side]["location"]["line"] - 1] for side in ("first", "second"))
    assert "tcgen05.cp" in write and "tcgen05.mma" in read
    assert race["region"]["offset"] % 16 == 8
