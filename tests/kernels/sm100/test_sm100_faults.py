"""Faults planted in the Blackwell kernel's source, each of which the emulator must expose."""

import pytest

import cases
import reference
from nvfp4_dual_gemm.emulator import api
from sources import edited

KERNEL, TILE, FEED = "sm100/kernel.cuh", "sm100/tile.cuh", "sm100/feed.cuh"
MULTIPLY, OUTPUT = "sm100/multiply.cuh", "sm100/output.cuh"
DESCRIPTORS, PAIR = "ptx/tcgen05_descriptors.cuh", "ptx/tcgen05_pair.cuh"
WRONG = "wrong outputs"
AFTER = "ptx::tcgen05_fence_after_thread_sync();"
BEFORE = "ptx::tcgen05_fence_before_thread_sync();"

# By name: the file, what stands there, what takes its place, and what must be reported.
FAULTS = {
    # Descriptor bits
    "swizzle_mode": (DESCRIPTORS, "/*swizzle=*/2", "4", WRONG),
    "descriptor_version": (DESCRIPTORS, "kVersion = 1", "kVersion = 0", "descriptor"),
    "operand_type": (DESCRIPTORS, "kE2M1 = 1", "kE2M1 = 5", "descriptor"),
    # Phases
    "loader_phase": (FEED, "at.phase ^ 1", "at.phase", "mbarrier"),
    "second_tiles_phase": (OUTPUT, "shared.up_done, round % 2", "shared.up_done, 0", "race"),
    # Byte and arrival counts
    "bytes_of_one_cta": (FEED, "kPairCtas * Tile::kGateBytes", "Tile::kGateBytes", "mbarrier"),
    "too_many_bytes": (FEED, "kPairCtas * Tile::kUpBytes", "3 * Tile::kUpBytes", "deadlock"),
    "arrivals_of_one_cta": (KERNEL, "kPairCtas * kEpilogueWarps", "kEpilogueWarps", "mbarrier"),
    # Waits
    "no_wait_for_b2": (MULTIPLY, "if (P::kUp) wait(", "if (false) wait(", "race"),
    "no_wait_for_free_sums": (MULTIPLY, "wait(shared.sums_free, round % 2);", "", "race"),
    "no_wait_for_last_commits": (FEED, "i < Tile::kStages;", "i < 0;", "cta-lifetime"),
    "no_wait_for_earlier_kernel": (
        FEED,
        "first(); ptx::griddepcontrol_wait();",
        "first();",
        "race",
    ),
    "stage_freed_by_the_gate": (
        MULTIPLY,
        "if (P::kUp) commit(",
        "if (P::kGate) commit(",
        "mbarrier",
    ),
    "lead_longer_than_ring": (
        TILE,
        "std::min(kStages, ceil_div",
        "std::max(kStages + 1, ceil_div",
        "deadlock",
    ),
    # Fences and scopes
    "no_fence_before_reading_sums": (
        OUTPUT,
        f"__syncwarp(); {AFTER}",
        "__syncwarp();",
        "tcgen05-fence",
    ),
    "no_fence_before_freeing_sums": (
        OUTPUT,
        f"{BEFORE} __syncwarp();",
        "__syncwarp();",
        "tcgen05-fence",
    ),
    "barriers_not_published": (KERNEL, "ptx::fence_mbarrier_init();", "", "init-fence"),
    "remote_arrival_at_cta_scope": (
        PAIR,
        "arrive.relaxed.cluster",
        "arrive.relaxed.cta",
        "cta-scope",
    ),
    "no_barrier_before_dealloc": (
        KERNEL,
        "ptx::cluster_arrive_relaxed(); ptx::cluster_wait();",
        "",
        "early-dealloc",
    ),
    # Scale columns and lanes
    "lower_half_of_scale_block": (MULTIPLY, "sfb2_tmem + sfb_skip", "sfb2_tmem", WRONG),
    "one_set_of_scale_columns": (MULTIPLY, "+ index * Tile::kStageScaleColumns", "", "scale-reuse"),
    "another_warps_lanes": (OUTPUT, "warp % 4 * 32", "(warp - 2) % 4 * 32", "tmem-lane"),
    # Tails
    "last_k_dropped": (
        "sm100/configs.cuh",
        "order, ceil_div(p.k, kStageK)",
        "order, p.k / kStageK",
        WRONG,
    ),
    "rows_past_m": (OUTPUT, "row < p.m ? p.n - column : 0", "p.n - column", "out-of-bounds"),
    "columns_past_n": (OUTPUT, "columns_left > kRun / 2", "columns_left > 0", "out-of-bounds"),
    "sums_not_cleared": (MULTIPLY, "/*accumulate=*/k > 0", "k + round > 0", WRONG),
}


def findings(csrc=None):
    """Of one pair on three ragged tiles, with a K that wraps the ring and ends inside a stage."""
    data = cases.random_data(200, 168, 2368)
    try:
        api.run(data, csrc=csrc, config="256x64", sms=2)
    except api.Fault as fault:
        return fault.findings
    right, message = reference.check_implementation(data, data[cases.C])
    return {} if right else {WRONG: message}


def test_the_kernel_as_it_is_gives_no_finding():
    assert findings() == {}


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_caught(name, tmp_path):
    *edit, kind = FAULTS[name]
    assert kind in findings(edited(tmp_path, *edit))


def test_a_map_left_as_the_driver_made_it_is_caught(tmp_path):
    csrc = edited(tmp_path, "core/tensor_map.h", "NVFP4_ARCH == 100", "false")
    with pytest.raises(api.Fault, match=r"bit 85 .* of b1, which has 123904"):
        cases.batches_that_overlap(lambda data: api.run(data, csrc=csrc), "cpu")
