"""Two kernels from the contest, written for a B200 by others, calibrate the emulator.

They are not ours to ship, so these tests skip unless they lie in shared/proven beside the checkout.
"""

import pytest
import torch

import cases
import reference
from nvfp4_dual_gemm.emulator import api, custom_kernel
from sources import PROVEN

PAIRS, SINGLES = PROVEN / "372571.cu", PROVEN / "241202.cu"

pytestmark = [
    pytest.mark.skipif(not PAIRS.exists(), reason="the contest entries are not at hand"),
    pytest.mark.filterwarnings("ignore::nvfp4_dual_gemm.emulator.api.Departure"),
]

# What a reading of each entry against the manual finds, and nothing more.
BOTH = {"uniform-poll", "stride-order", "scale-reuse", "tcgen05-fence"}
DEPARTURES = {
    PAIRS: BOTH | {"tmem-lane", "unsynchronised-alloc", "cta-scope"},
    SINGLES: BOTH
    | {"early-dealloc", "partial-warp", "generic-address", "lane-race", "proxy-fence"},
}
WHEN_NARROW = {PAIRS: {"copy-order", "assumed-address"}, SINGLES: {"copy-order"}}


@pytest.mark.parametrize("source", [PAIRS, SINGLES], ids=lambda path: path.stem)
@pytest.mark.parametrize(("m", "width"), [(256, 64), (512, 128)])
@pytest.mark.parametrize("seed", [None, 7])
def test_matches_the_reference(source, m, width, seed):
    data = cases.random_data(m, 256, 7168, seed=width)
    data[-1].fill_(torch.nan)
    report = api.run(data, source=source, strict=False, seed=seed)
    assert reference.check_implementation(data, data[-1]) == (True, "")
    assert report.counts["ctas"] == m // 128 * 256 // width
    assert set(report.departures) == DEPARTURES[source] | (
        WHEN_NARROW[source] if width == 64 else set()
    )


def test_strict_mode_reports_the_early_dealloc():
    with pytest.raises(RuntimeError, match=r"(?s)\[early-dealloc\].*warp 0 .*241202\.cu:268"):
        custom_kernel(cases.random_data(128, 128, 256), source=SINGLES)


@pytest.mark.parametrize(
    ("m", "k", "kibibytes", "mma_cycles", "outputs"),
    [
        (256, 7168, 840, 43.5, 128 * 64),
        (512, 7168, 1064, 64, 128 * 128),
        (256, 4096, 480, 43.5, 128 * 64),
    ],
)
def test_counts_agree_with_arithmetic(m, k, kibibytes, mma_cycles, outputs):
    counts = api.cost(m, 128, k, source=PAIRS)
    assert counts["smem_fill_bytes"] == kibibytes * 1024
    assert counts["mma_cycles"] == 2 * k // 64 * mma_cycles
    assert counts["tail_sfu_ops"] == 2 * outputs  # An exponential and a division each.
    assert counts["mma_smem_bytes"] == k // 2 * (128 + outputs // 128)  # A once for both products.
    assert counts["tail_store_requests"] == outputs // 8
    assert counts["store_sector_efficiency"] == 0.5  # Four lanes write 16 bytes of a row.
