"""SentryWard on one pair of the library's swapped and encoding tiles.

It knows block-scaled MMAs only of 64, 128 and 256 columns, so the runs here have those widths.
"""

import struct

import pytest
import torch

from nvfp4_dual_gemm._library import trials
from nvfp4_dual_gemm._library.binaries import Binary
from nvfp4_dual_gemm.emulator import api, library
from sentry import MAP_BYTES, assert_race_free, verify_launch
from sources import edited

ENCODING = "quantized_gated_gemm"


class Run:
    """A trial on one pair in the emulator, and what SentryWard needs of it."""

    def __init__(self, operation, config, shape, edit_arguments=lambda *_: None):
        self.addresses = set()
        (trial,) = trials.trials(Binary(operation, "Nvfp4"), shape)
        edit_arguments(*trial.arguments)
        self.gpu = library.EmulatedKernels(config, self.call, sms=2)
        getattr(self.gpu, trial.operator)(*trial.arguments)

    def call(self, source, arguments, **options):
        self.addresses |= {t.data_ptr() for t in arguments.values() if torch.is_tensor(t)}
        self.source = {"source": source, "defines": options["defines"]}
        return api.call(source, arguments, **options)

    def verify(self, folder, number=0, csrc=None, **options):
        ptx = api.ptx(**self.source, csrc=csrc)
        return verify_launch(folder, self.gpu.reports[0], ptx, number, self.addresses, **options)


def test_a_swapped_tile_that_encodes(tmp_path):
    assert_race_free(Run(ENCODING, "192x256t", (40, 64, 256)).verify(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operation", "config", "shape"),
    [
        # The ring wraps, and sets of scale columns are used again.
        (ENCODING, "192x256t", (33, 64, 1280)),
        (ENCODING, "384x128t", (33, 64, 1280)),
        ("gemm", "192x256t", (33, 64, 1792)),
        # Two MMAs.
        ("gemm", "384x256t", (289, 64, 64)),
        # A second tile.
        (ENCODING, "256x64", (264, 64, 64)),
        (ENCODING, "256x128", (8, 256, 64)),
        (ENCODING, "192x128", (128, 256, 64)),
        ("gated_gemm", "192x256t", (33, 320, 64)),
        ("gated_gemm", "384x128t", (100, 192, 64)),
        ("gemm", "192x512t", (33, 576, 64)),
        ("gemm", "384x256t", (33, 320, 64)),
    ],
    ids=str,
)
def test_dense_tiles(tmp_path, operation, config, shape):
    assert_race_free(Run(operation, config, shape).verify(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("config", ["192x256t", "192x512t", "384x256t"])
@pytest.mark.parametrize(
    ("operation", "launch"),
    [("quantized_experts", 2), ("quantized_ungated_experts", 2), ("quantized_experts", 4)],
    ids=["gated", "ungated", "down"],
)
def test_two_runs_of_experts(tmp_path, operation, config, launch):
    """Configs of 128 tokens have the kernels of those of 192."""

    def route(_x, ids, *_):
        ids[:, 0], ids[:, 1], ids[33:, 1] = 1, 3, -1

    run = Run(operation, config, (40, 64, 64), route)
    parameters = bytes.fromhex(run.gpu.reports[0].launches[launch]["parameters"][0])
    maps = 7 if (operation, launch) == ("quantized_experts", 2) else 5
    runs, count, *words = struct.unpack_from("<20Q", parameters + bytes(160), maps * MAP_BYTES)
    run.addresses |= {runs, count} | {word for word in words if abs(word - runs) < 1 << 24}
    tables = {runs: [[1, 0, 40, 0], [3, 40, 33, 0]], count: [[2]]}
    # Whether an expert has a factor is data, so it follows one of the two ways to store.
    assert_race_free(run.verify(tmp_path, launch, tables=tables, representative_branches=True))


@pytest.mark.slow
def test_it_notices_a_missing_wait(tmp_path):
    faulty = edited(tmp_path, "kernels/sm100/swapped/output.cuh", "wait(done, parity);", "")
    result = Run("gemm", "192x256t", (33, 64, 64)).verify(tmp_path, csrc=faulty)
    assert result["result"] == "potential_race", result["diagnostics"][:3]
