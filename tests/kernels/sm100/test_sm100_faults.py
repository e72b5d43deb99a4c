"""Faults planted in the Blackwell kernel's source, each of which the emulator must expose."""

import pytest

import cases
import reference
from nvfp4_dual_gemm.emulator import api
from sm100_tiles import TILES
from sources import edited

KERNEL, TILE, FEED = (
    "kernels/sm100/kernel.cuh",
    "kernels/sm100/tile.cuh",
    "kernels/sm100/loader.cuh",
)
MULTIPLY, OUTPUT = "kernels/sm100/multiply.cuh", "kernels/sm100/output.cuh"
GATED = "kernels/sm100/output_gated.cuh"
DESCRIPTORS, PAIR = "ptx/tcgen05_descriptors.cuh", "ptx/tcgen05_pair.cuh"
WRONG = "wrong outputs"
AFTER = "ptx::tcgen05_fence_after_thread_sync();"
BEFORE = "ptx::tcgen05_fence_before_thread_sync();"

# By name: the file, what stands there, what takes its place, and what must be reported. Where
# a fault breaks two rules, the config decides which is met first.
FAULTS = {
    # Descriptor bits
    "swizzle_mode": (DESCRIPTORS, "/*swizzle=*/2", "4", WRONG),
    "descriptor_version": (DESCRIPTORS, "kVersion = 1", "kVersion = 0", "descriptor"),
    "operand_type": (DESCRIPTORS, "kE2M1 = 1", "kE2M1 = 5", "descriptor"),
    # Phases
    "loader_phase": (FEED, "at.phase ^ 1", "at.phase", "deadlock"),
    "second_tiles_phase": (OUTPUT, "round % 2, place", "0, place", "mbarrier or race"),
    # Byte and arrival counts
    "bytes_of_one_cta": (
        FEED,
        "kPairCtas * Tile::kGateBytes",
        "Tile::kGateBytes",
        "mbarrier or deadlock",
    ),
    "too_many_bytes": (FEED, "kPairCtas * Tile::kUpBytes", "3 * Tile::kUpBytes", "deadlock"),
    "arrivals_of_one_cta": (KERNEL, "kPairCtas * kEpilogueWarps", "kEpilogueWarps", "mbarrier"),
    # Waits
    "no_wait_for_b2": (MULTIPLY, "if (P::kUp) wait(", "if (false) wait(", "race"),
    "no_wait_for_free_sums": (
        MULTIPLY,
        "wait(shared.sums_free, round % 2);",
        "",
        "mbarrier or race",
    ),
    "no_wait_for_last_commits": (FEED, "i < Tile::kStages;", "i < 0;", "cta-lifetime"),
    "no_wait_for_earlier_kernel": (
        FEED,
        "ptx::griddepcontrol_wait();",
        "",
        "race",
    ),
    "stage_freed_by_the_gate": (
        MULTIPLY,
        "if (P::kUp) commit(",
        "if (P::kGate) commit(",
        "mbarrier or race",
    ),
    "no_wait_for_up_sums": (GATED, "out.wait_for(out.shared.up_done);", "", "race"),
    "no_wait_for_staging": (OUTPUT, "wait_for_stores(); Tile::Output", "Tile::Output", "race"),
    "no_wait_for_last_stores": (KERNEL, "wait_for_stores();", "", "unawaited-store"),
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
    "no_fence_before_stores": (OUTPUT, "ptx::fence_proxy_async();", "", "proxy-fence"),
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
    "another_warps_lanes": (OUTPUT, "quarter = warp % 4", "quarter = index % 4", "tmem-lane"),
    # Edges and outputs
    "staging_not_swizzled": (OUTPUT, "^ lane % 8", "", WRONG),
    "last_k_dropped": (
        "kernels/sm100/configs.cuh",
        "order, ceil_div(p.k, kStageK)",
        "order, p.k / kStageK",
        WRONG,
    ),
    "sums_not_cleared": (MULTIPLY, "/*accumulate=*/k > 0", "k + round > 0", WRONG),
}

# The faults that lie in code which only some tiles use.
CAN_BREAK = {
    "no_wait_for_up_sums": lambda tile: tile.lead,
    "stage_freed_by_the_gate": lambda tile: tile.lead,
    "lower_half_of_scale_block": lambda tile: tile.columns == 64,
}

GATHERING_FAULTS = {
    "idle_lanes_not_cleared": (KERNEL, "clear_idle_lanes(shared)", "", "uninitialised"),
    "zeros_not_released": (FEED, "ptx::fence_release_shared_cluster();", "", "race"),
    "leftovers_of_one_block": (TILE, "24 + group * 128", "24 + group * 8", WRONG),
    "scales_read_in_block_order": (MULTIPLY, "? 512 : 128,", "? 128 : 128,", WRONG),
}


def findings(config, csrc=None):
    """Of one pair on several ragged tiles, with a K that wraps the ring and ends inside a stage."""
    data = cases.random_data(256 if TILES[config].gathers else 200, 168, 2368)
    try:
        api.run(data, sms=2, **TILES[config].alone(csrc))
    except api.Fault as fault:
        return fault.findings
    right, message = reference.check_implementation(data, data[cases.C])
    return {} if right else {WRONG: message}


def planted():
    """The default run takes each fault once, on a config that has all that it can break."""
    for config, tile in TILES.items():
        for name, fault in FAULTS.items():
            if name not in CAN_BREAK or CAN_BREAK[name](tile):
                marks = [pytest.mark.slow] * (config != "256x64+4")
                yield pytest.param(config, fault, id=f"{config}-{name}", marks=marks)
    for name, fault in GATHERING_FAULTS.items():
        yield pytest.param("192x128", fault, id=f"192x128-{name}")


@pytest.mark.parametrize("config", ["256x64+4", "192x128"])
def test_the_kernel_as_it_is_gives_no_finding(config):
    assert findings(config) == {}


@pytest.mark.parametrize(("config", "fault"), list(planted()))
def test_fault_is_caught(config, fault, tmp_path):
    *edit, kinds = fault
    assert set(kinds.split(" or ")) & set(findings(config, edited(tmp_path, *edit)))


def test_a_map_left_as_the_driver_made_it_is_caught(tmp_path):
    csrc = edited(tmp_path, "host/tensor_map.h", "NVFP4_HAS_FP4", "false")
    with pytest.raises(api.Fault, match=r"bit 85 .* of b1, which has 123904"):
        cases.batches_that_overlap(lambda data: api.run(data, **TILES["256x64"].alone(csrc)), "cpu")
