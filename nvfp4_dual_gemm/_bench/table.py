"""Reads and writes an architecture's dispatch table, csrc/ops/contest/smXX_table.h."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from nvfp4_dual_gemm import _paths
from nvfp4_dual_gemm._bench.shapes import Shape

_ROW = re.compile(r'\{(\d+), *(\d+), *(\d+), *"([^"]+)"\},?(?: *// (.*))?')
_FILE = """\
// The config for each listed shape on {family}. `nvfp4-dual-gemm tune` rewrites this file.
#pragma once

#include "host/config.h"

namespace nvfp4 {{

const std::vector<TableRow> kTable = {{
{rows}}};

}}  // namespace nvfp4
"""
_FAMILIES = {"sm90": "Hopper", "sm100": "Blackwell"}


class Row(NamedTuple):
    config: str
    origin: str  # Where the choice comes from. Each row has its own, as a run may time only some.


def path_for(arch: int) -> Path:
    if f"sm{arch}" not in _FAMILIES:
        raise RuntimeError(
            "only Hopper and Blackwell have a table to tune, and this build has the portable "
            "kernel alone, which chooses its config by estimate"
        )
    return _paths.CSRC / "ops/contest" / f"sm{arch}_table.h"


def parse(text: str) -> dict[Shape, Row]:
    return {
        Shape(int(m), int(n), int(k)): Row(config, origin or "Untimed.")
        for m, n, k, config, origin in _ROW.findall(text)
    }


def render(arch: str, rows: Mapping[Shape, Row]) -> str:
    """The whole file, laid out as clang-format would."""
    entries = [f'{{{s.m}, {s.n}, {s.k}, "{row.config}"}},' for s, row in rows.items()]
    width = max(map(len, entries))
    lines = [
        f"    {entry:<{width}}  // {row.origin}\n"
        for entry, row in zip(entries, rows.values(), strict=True)
    ]
    return _FILE.format(family=_FAMILIES[arch], rows="".join(lines))
