"""The Blackwell kernel's counted costs, and which config a shape takes."""

import functools

import pytest

import cases
from nvfp4_dual_gemm._bench import shapes
from nvfp4_dual_gemm.emulator import api
from sm100_tiles import TILES, every_config
from sources import PROVEN

PEER = PROVEN / "372571.cu"


@functools.cache
def first_pair(m, n, k, **options):
    """In a single wave of whole tiles every pair does the same work, so one stands for all."""
    return api.run(cases.random_data(m, n, k), clusters=[0], **options)


def kernel_of(config):
    return first_pair(128, 8, 64, config=config).launches[0]["kernel"]


@every_config
def test_counts_agree_with_arithmetic(config):
    tile, stages = TILES[config], 16
    counts = first_pair(384, 128, 256 * stages, config=config).counts
    rows = tile.rows // 2
    assert counts["smem_fill_bytes"] == stages * (rows * 144 + tile.columns * 128 + 2 * 2048)
    assert counts["mma_smem_bytes"] == (stages * (128 + tile.columns) + tile.lead * 128) * 128
    assert counts["sfu_ops"] == rows * tile.columns * 3 // 2
    assert counts["tail_sfu_ops"] <= counts["sfu_ops"] / (2 if tile.lead else 1)
    assert counts["tail_store_requests"] == rows * tile.columns // 64  # Whole lines.
    assert counts["store_sector_efficiency"] == 1
    assert counts["instructions_before_first_load"] <= 80


@pytest.mark.parametrize("shape", shapes.RANKED, ids=str)
@pytest.mark.skipif(not PEER.exists(), reason="needs contest entry 372571, which is not ours")
@pytest.mark.filterwarnings("ignore::nvfp4_dual_gemm.emulator.report.Departure")
def test_no_worse_than_a_contest_entry(shape):
    ours = first_pair(*shape[:3]).counts
    theirs = first_pair(*shape[:3], source=PEER, strict=False).counts
    for key in ("smem_fill_bytes", "mma_cycles", "tail_sfu_ops", "instructions_before_first_load"):
        assert 0 < ours[key] <= theirs[key], key
    assert 0 < ours["tail_store_requests"] <= theirs["tail_store_requests"] / 8
    assert ours["mma_smem_bytes"] <= theirs["mma_smem_bytes"] * (1 if shape.m == 256 else 1.06)


@pytest.mark.parametrize(
    ("shape", "config", "ctas"),
    [
        *zip(
            (shape[:3] for shape in shapes.RANKED),
            ("256x64", "256x128", "256x64", "192x128"),
            (128, 128, 96, 144),
            strict=True,
        ),
        # These are in no table.
        ((200, 4096, 1024), "256x64", 128),
        ((512, 3072, 1024), "192x128", 144),
        ((2048, 4096, 1024), "256x128", 148),
    ],
)
def test_choice(shape, config, ctas):
    (launch,) = first_pair(*shape).launches
    assert (launch["kernel"], launch["grid"]) == (kernel_of(config), [ctas, 1, 1])
