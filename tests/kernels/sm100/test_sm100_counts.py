"""The Blackwell kernel's counted costs on the ranked shapes."""

import functools

import pytest

import cases
from nvfp4_dual_gemm._bench import shapes
from nvfp4_dual_gemm.emulator import api
from sources import PROVEN

PEER = PROVEN / "372571.cu"

ranked = pytest.mark.parametrize("shape", shapes.RANKED, ids=str)


@functools.cache
def first_pair(shape, source=None):
    """In a single wave of whole tiles every pair does the same work, so one stands for all."""
    data = cases.random_data(shape.m, shape.n, shape.k)
    return api.run(data, source=source, strict=source is None, clusters=[0])


@ranked
def test_nothing_is_loaded_or_multiplied_twice_and_no_silu_waits(shape):
    report = first_pair(shape)
    width, steps = shape.m // 4, shape.k // 256
    assert report.launches[0]["grid"] == [shape.m // 128 * shape.n // width, 1, 1]
    assert report.counts["smem_fill_bytes"] == steps * ((128 + width) * 128 + 3 * 2048)
    assert [cta["mmas"] for cta in report.ctas] == [2 * shape.k // 64] * 2
    assert report.counts["sfu_ops"] == 128 * width * 3 // 2
    assert report.counts["tail_sfu_ops"] == 0
    assert report.counts["store_sector_efficiency"] == 1


@ranked
@pytest.mark.skipif(not PEER.exists(), reason="needs contest entry 372571, which is not ours")
@pytest.mark.filterwarnings("ignore::nvfp4_dual_gemm.emulator.report.Departure")
def test_no_worse_than_a_contest_entry_and_half_its_tail(shape):
    ours, theirs = first_pair(shape).counts, first_pair(shape, PEER).counts
    assert 0 < ours["smem_fill_bytes"] <= theirs["smem_fill_bytes"]
    assert 0 < ours["mma_cycles"] <= theirs["mma_cycles"]
    assert theirs["tail_sfu_ops"] > 0 and ours["tail_sfu_ops"] <= theirs["tail_sfu_ops"] / 2


@pytest.mark.parametrize(("m", "n", "width"), [(16, 4096, 64), (2048, 4096, 128)])
def test_an_unlisted_shape_takes_narrow_tiles_only_to_fill_the_gpu(m, n, width):
    (launch,) = api.run(cases.random_data(m, n, 1024), clusters=[0]).launches
    assert f"Li{width}E" in launch["kernel"]
    assert launch["grid"][0] == min(148, 2 * -(-m // 256) * n // width)
