"""Faults planted in the swapped tiles, the encoding and the gather, which must be exposed."""

import pytest

import products
from nvfp4_dual_gemm._library import trials
from nvfp4_dual_gemm._library.binaries import QUANTIZED_EXPERTS, QUANTIZED_GATED_GEMM
from nvfp4_dual_gemm.emulator import api
from sources import edited

LOADER, MULTIPLY, OUTPUT, ORDER = (
    f"kernels/sm100/swapped/{name}.cuh" for name in ("loader", "multiply", "output", "order")
)
ENCODED, GATHER = "kernels/sm100/output_encoded.cuh", "kernels/experts/gather.cuh"
WRONG = "wrong outputs"

# What runs: a binary, its config, and a shape on which one pair has several tiles.
TWO = QUANTIZED_GATED_GEMM, "192x256t", (150, 320, 1344)
INTERLEAVED = QUANTIZED_GATED_GEMM, "384x128t", (300, 192, 1344)
STRIPS = QUANTIZED_GATED_GEMM, "256x64", (150, 128, 64)
EXPERTS = QUANTIZED_EXPERTS["experts"], "192x256t", (200, 64, 64)
LONG_ROWS = QUANTIZED_EXPERTS["experts"], "192x512t", (60, 64, 1088)  # Two warps gather each.

# By name: what runs, the file, what stands there, what takes its place, and what must be reported.
FAULTS = {
    "scale_set_still_in_use": (
        TWO,
        MULTIPLY,
        "wait_for_scale_set<Tile>(shared, at);",
        "",
        "scale-reuse",
    ),
    "bytes_of_the_longest_run": (
        TWO,
        LOADER,
        "token_bytes(place.padded_rows())",
        "token_bytes(192)",
        "deadlock",
    ),
    "second_mma_has_the_first_scales": (
        INTERLEAVED,
        MULTIPLY,
        "+ start / kRowsPerScaleColumn",
        "",
        WRONG,
    ),
    "chunk_read_before_it_is_staged": (
        TWO,
        OUTPUT,
        "__syncwarp(); const uint32_t group",
        "const uint32_t group",
        "lane-race",
    ),
    "padding_of_strips_left": (STRIPS, ENCODED, "- m < padding", "- m < 0", WRONG),
    "runs_read_too_soon": (EXPERTS, ORDER, "{ ptx::griddepcontrol_wait(); }", "{}", "race"),
}
SLOW_FAULTS = {
    "scale_set_of_the_wrong_lap": (TWO, MULTIPLY, "at.phase ^ wraps", "at.phase", "deadlock"),
    "no_fence_before_reading_sums": (
        TWO,
        OUTPUT,
        "ptx::tcgen05_fence_after_thread_sync();",
        "",
        "tcgen05-fence",
    ),
    "no_wait_for_sums": (
        TWO,
        OUTPUT,
        "wait(done, parity);",
        "",
        "race or mbarrier or uninitialised",
    ),
    "no_wait_for_loaded_sums": (TWO, OUTPUT, "ptx::tcgen05_wait_ld();", "", "race"),
    "second_tiles_phase": (TWO, OUTPUT, "round % 2", "0", "race or mbarrier"),
    "both_ctas_load_one_half": (TWO, LOADER, "+ rank * share", "", WRONG),
    "one_block_of_scales": (
        TWO,
        MULTIPLY,
        "block * kScaleBlockRows >= run.padded_rows",
        "true",
        "uninitialised",
    ),
    "padding_of_a_run_left": (TWO, OUTPUT, "own < end;", "own < 0;", WRONG),
    "rows_past_the_run_stored": (TWO, OUTPUT, "; own < place.rows)", "; true)", "out-of-bounds"),
    "halves_not_traded": (INTERLEAVED, OUTPUT, "trade(chunks[0], chunks[1])", "", WRONG),
    "lines_of_the_first_cta": (INTERLEAVED, LOADER, "line = rank * kHalfWarp +", "line =", WRONG),
    "scales_read_in_block_order": (
        INTERLEAVED,
        MULTIPLY,
        "stage.weight_scales[i], Tile::kInterleaves",
        "stage.weight_scales[i], false",
        WRONG,
    ),
    "strip_not_unswizzled": (STRIPS, ENCODED, "^ line)", ")", WRONG),
    "strip_read_before_it_is_staged": (
        STRIPS,
        ENCODED,
        "__syncwarp(); const auto half",
        "const auto half",
        "lane-race",
    ),
    "scales_of_the_first_expert": (
        EXPERTS,
        LOADER,
        "place.expert * ceil_div",
        "0 * ceil_div",
        WRONG,
    ),
    "scales_where_the_run_was": (
        EXPERTS,
        GATHER,
        "place * p.scale_pitch",
        "index * p.scale_pitch",
        WRONG,
    ),
    "unfixed_expert_skipped": (
        EXPERTS,
        GATHER,
        "p.skips_fixed && fixed > 0",
        "p.skips_fixed",
        WRONG,
    ),
    "rows_share_their_largest": (LONG_ROWS, GATHER, "__syncthreads();", "", "race"),
}


def findings(binary, config, shape, csrc=None):
    (trial,) = trials.trials(binary, shape)
    gpu = products.kernels(100, config, sms=2, csrc=csrc)
    try:
        result = getattr(gpu, trial.operator)(*trial.arguments)
    except api.Fault as fault:
        return fault.findings
    message = trial.compare(result)
    return {WRONG: message} if message else {}


@pytest.mark.parametrize("run", [TWO, INTERLEAVED, STRIPS, EXPERTS], ids=lambda run: run[1])
def test_the_kernels_as_they_are_give_no_finding(run):
    assert findings(*run) == {}


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(fault, id=name, marks=[pytest.mark.slow] * (name in SLOW_FAULTS))
        for name, fault in (FAULTS | SLOW_FAULTS).items()
    ],
)
def test_fault_is_caught(fault, tmp_path):
    run, *edit, kinds = fault
    found = findings(*run, edited(tmp_path, *edit))
    assert set(kinds.split(" or ")) & set(found), found
