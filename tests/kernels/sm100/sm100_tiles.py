"""The contest's tcgen05 configs, and what the tests expect of each."""

from pathlib import Path
from typing import NamedTuple

import pytest

from nvfp4_dual_gemm.emulator import api

ONE_TILE = Path(__file__).with_name("one_tile.cu")
ENTRIES = Path(api.__file__).with_name("entries")


class Tile(NamedTuple):
    rows: int
    columns: int
    lead: int

    @property
    def stages(self):
        return {64: 7, 128: 5}[self.columns]

    @property
    def gathers(self):
        return self.rows == 192

    def alone(self, csrc=None):
        """Options for the emulator that build this tile and no other."""
        defines = [f"{name.upper()}={value}" for name, value in self._asdict().items()]
        return {"source": ONE_TILE, "defines": defines, "include": [ENTRIES], "csrc": csrc}


# test_sm100_results.py holds this to the build's own list, and test_sm100_counts.py to its work.
TILES = {
    "256x64": Tile(256, 64, 0),
    "256x128": Tile(256, 128, 3),
    "192x128": Tile(192, 128, 3),
    "256x64+4": Tile(256, 64, 4),
    "256x128+5": Tile(256, 128, 5),
}
DEFAULTS = [name for name in TILES if "+" not in name]

every_config = pytest.mark.parametrize("config", TILES)
# For what the lead cannot change.
every_default = pytest.mark.parametrize(
    "config", [pytest.param(n, marks=[pytest.mark.slow] * (n not in DEFAULTS)) for n in TILES]
)
