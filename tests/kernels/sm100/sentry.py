"""Hands a launch of the Blackwell kernel to SentryWard."""

import json
import re
import struct

import pytest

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
        assert count or "collector" in pattern, pattern  # Swapped tiles have no such hints.
    return ptx


def description(report, number, addresses, tables):
    """A launch in SentryWard's input format. `tables` has the integers at some of `addresses`."""
    launch = report.launches[number]
    parameters = bytes.fromhex(launch["parameters"][0])
    placed = {parameters.find(bytes.fromhex(each["encoded"])): each for each in report.tensor_maps}
    placed.pop(-1, None)
    declarations, maps, scalars, arrays = [], [], [], []
    for offset, tensor_map in placed.items():
        place = {"offset": offset, "object": f"tensor{offset}"}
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
    for offset in range(len(maps) * MAP_BYTES, len(parameters), 8):
        (word,) = struct.unpack_from("<Q", parameters, offset)
        if word in tables:
            arrays.append({"offset": offset, "shapes": tables[word]})
        if word in addresses:
            pointer = {"type": "pointer", "space": "global", "object": f"array{word}"}
            declarations.append({"offset": offset} | pointer)
        else:
            halves = enumerate(struct.unpack_from("<2I", parameters, offset))
            scalars += [{"offset": offset + 4 * i, "type": "u32", "value": v} for i, v in halves]
    fields = {"declarations": declarations, "arguments": scalars, "tma_descriptors": maps}
    fields["shape_arrays"] = arrays
    return {
        "schema": "spverify.kernel-input/v1",
        "entry": launch["kernel"],
        "launch": {
            **{f"{level}_dim": launch[level] for level in ("grid", "block", "cluster")},
            "dynamic_shared_bytes": launch["shared_bytes"],
        },
        **{name: [{"parameter": 0} | item for item in items] for name, items in fields.items()},
    }


def verify_launch(folder, report, ptx, number=0, addresses=(), tables=None, **assumptions):
    described = description(report, number, addresses, tables or {}) | {"assumptions": assumptions}
    (folder / "kernel.ptx").write_text(readable(ptx))
    (folder / "input.json").write_text(json.dumps(described))
    return sentryward.verify(
        folder / "kernel.ptx", input=folder / "input.json", timeout_seconds=1800
    )


def assert_race_free(result):
    assert result["result"] == "race_free" and not result["warnings"], result["diagnostics"][:3]
