"""Each rule of the emulator, broken on purpose in a small kernel that is otherwise right."""

import re

import pytest
import torch
from probing import KERNELS, emulate, random_bytes

from nvfp4_dual_gemm.emulator.api import Departure, Fault

SOURCE = KERNELS / "flawed.cu"
PIPELINE, EXCHANGE, ORDINARY, HAND_OVER = range(4)
SCHEDULES = [None, 1, 2, 3]

# By flaw: its kernel, the kind reported, and words from the message.
FATAL = {
    "no_wait_for_load": (PIPELINE, "race", "read of shared memory"),
    "stale_parity": (PIPELINE, "race|deadlock", ""),
    "stage_overwritten": (PIPELINE, "race", "is not ordered after the read\n    of `tcgen05"),
    "poll_without_loop": (PIPELINE, "race|uninitialised", "tensor memory"),
    "accumulators_overlap": (PIPELINE, "race", "column 4"),
    "too_few_bytes_expected": (PIPELINE, "race|mbarrier", ""),
    "waiter_may_be_lapped": (PIPELINE, "mbarrier|deadlock", ""),
    "too_many_bytes_expected": (PIPELINE, "deadlock", "0 of 1 arrivals and 16 bytes"),
    "too_many_arrivals_expected": (PIPELINE, "deadlock", "1 of 2 arrivals and 0 bytes"),
    "mbarrier_not_initialised": (PIPELINE, "mbarrier", "no mbarrier has been initialised"),
    "store_over_mbarrier": (PIPELINE, "mbarrier", "holds the mbarrier"),
    "copy_past_tensor": (PIPELINE, "out-of-bounds", "byte 2064 of a, which has 4096"),
    "copy_misaligned": (PIPELINE, "misaligned", "multiple of 16"),
    "descriptor_version": (PIPELINE, "descriptor", "bits 46-48"),
    "transposed_operand": (PIPELINE, "descriptor", "transposed"),
    "odd_scale_column": (PIPELINE, "misaligned", "B's scales"),
    "scales_not_copied": (PIPELINE, "uninitialised", "column 16"),
    "accumulator_not_cleared": (PIPELINE, "uninitialised", "column 0"),
    "odd_allocation": (PIPELINE, "tmem", "power of two"),
    "unallocated_columns": (PIPELINE, "tmem", "column 32 of CTA rank 0 is not allocated"),
    "lanes_of_two_warps": (PIPELINE, "misaligned", "the first lane must be a multiple of 32"),
    "lanes_disagree": (PIPELINE, "divergence", "same operand"),
    "never_freed": (PIPELINE, "tmem", "without freeing"),
    "wrong_size_freed": (PIPELINE, "tmem", "no allocation of 512 columns"),
    "no_such_cta": (EXCHANGE, "out-of-bounds", "in a cluster of 2"),
    "other_word_read_early": (PIPELINE, "uninitialised", "shared memory"),
    "all_store_two_values": (ORDINARY, "race", "a write of shared memory"),
    "lanes_store_their_own": (HAND_OVER, "race", "a read of shared memory"),
    "peer_exits_early": (EXCHANGE, "cta-lifetime", "CTA rank 1 (has exited|exits while)"),
    "source_overwritten": (EXCHANGE, "race", "cp.async.bulk"),
    "init_after_barrier": (EXCHANGE, "mbarrier", "initialis"),
    "relaxed_arrival": (EXCHANGE, "race", "no release and acquire"),
    "too_many_arrivals": (EXCHANGE, "mbarrier", "more than its 1 arrivals"),
    "arrival_in_unseen_phase": (EXCHANGE, "mbarrier", "a wait on the phase before"),
    "wait_on_peer": (EXCHANGE, "out-of-bounds", "in another CTA"),
    "no_block_barrier": (ORDINARY, "race", "st.shared"),
    "no_wait_for_earlier_grid": (ORDINARY, "race", "griddepcontrol.wait"),
    "shared_not_written": (ORDINARY, "uninitialised", "shared memory"),
    "past_shared": (ORDINARY, "out-of-bounds", "shared memory"),
    "past_output": (ORDINARY, "out-of-bounds", "byte 512 of c"),
    "input_written": (ORDINARY, "out-of-bounds", "a, an input"),
    "store_misaligned": (ORDINARY, "misaligned", "multiple of 4"),
    "flag_never_set": (ORDINARY, "deadlock", "ld.volatile"),
    "late_wait_without_cluster": (ORDINARY, "deadlock", "barrier.cluster.wait"),
    "endless_loop": (ORDINARY, "deadlock", "has not ended"),
    "barriers_differ": (ORDINARY, "deadlock", "bar.sync"),
    "barrier_counts_differ": (ORDINARY, "barrier", "both"),
    "unknown_instruction": (ORDINARY, "unsupported", "pmevent"),
    "unknown_qualifier": (ORDINARY, "unsupported", "qualifier .rc8"),
    "unknown_register": (ORDINARY, "unsupported", "%pm0"),
    "device_assertion": (ORDINARY, "trap", "assertion"),
}

DEPARTURES = {
    "no_proxy_fence": (PIPELINE, "proxy-fence"),
    "no_fence_after_wait": (PIPELINE, "tcgen05-fence"),
    "no_fence_before_barrier": (PIPELINE, "tcgen05-fence"),
    "no_wait_for_tmem_load": (PIPELINE, "early-dealloc"),
    "no_barrier_before_dealloc": (PIPELINE, "early-dealloc"),
    "no_barrier_after_alloc": (PIPELINE, "unsynchronised-alloc"),
    "alloc_result_unread": (PIPELINE, "assumed-address"),
    "scales_overwritten": (PIPELINE, "scale-reuse"),
    "copies_overlap": (PIPELINE, "copy-order"),
    "lane_past_128": (PIPELINE, "tmem-lane"),
    "lanes_of_another_warp": (PIPELINE, "tmem-lane"),
    "dealloc_by_one_thread": (PIPELINE, "partial-warp"),
    "uniform_poll": (PIPELINE, "uniform-poll"),
    "init_not_published": (EXCHANGE, "init-fence"),
    "arrival_at_cta_scope": (EXCHANGE, "cta-scope"),
    "exit_during_store": (EXCHANGE, "unawaited-store"),
    "no_warp_barrier": (ORDINARY, "lane-race"),
    "alloc_result_read_early": (PIPELINE, "unsynchronised-alloc"),
    "peer_not_started": (EXCHANGE, "early-peer"),
    "no_barrier_after_init": (HAND_OVER, "unsynchronised-init"),
    "all_store_one_value": (ORDINARY, "repeated-store"),
    "every_lane_stores": (HAND_OVER, "repeated-store"),
}

HOST_FAILURES = {
    "host_aborts": (ORDINARY, r"called abort\(\)"),
    "host_exits": (ORDINARY, r"called exit\(3\)"),
    "host_throws": (ORDINARY, "^the host's own words$"),
    "host_assertion": (ORDINARY, r"assertion .* failed at .*flawed.cu:\d+"),
    "too_many_threads": (ORDINARY, "1 to 1024 threads"),
    "shared_not_opted_in": (ORDINARY, "65536 bytes of dynamic shared memory"),
    "grid_not_in_clusters": (EXCHANGE, "no multiple of the cluster"),
}


def run(kernel, flaw="", **options):
    assert not flaw or f"HAS({flaw})" in SOURCE.read_text()
    key = sum(ord(letter) * 31**place for place, letter in enumerate(flaw)) % 2**32
    output = torch.full((128,), -1, dtype=torch.int32)
    emulate(SOURCE, random_bytes(4096) & 0x3F, torch.tensor([kernel, key]), output, **options)
    return output


@pytest.mark.parametrize("kernel", [PIPELINE, EXCHANGE, ORDINARY, HAND_OVER])
def test_no_flaw_no_complaint(kernel):
    expected = run(kernel)
    assert expected[0] != -1
    for seed in range(20):
        assert torch.equal(run(kernel, seed=seed), expected)


@pytest.mark.filterwarnings("ignore::nvfp4_dual_gemm.emulator.api.Departure")
@pytest.mark.parametrize("flaw", FATAL)
def test_fault_is_raised_even_when_lenient(flaw):
    kernel, kind, words = FATAL[flaw]
    for seed in (
        SCHEDULES[:1]
        if flaw in ("endless_loop", "poll_without_loop", "init_after_barrier")
        else SCHEDULES
    ):
        with pytest.raises(Fault, match=words or None) as caught:
            run(kernel, flaw, seed=seed, strict=False)
        assert re.fullmatch(kind, caught.value.kinds[0]), caught.value
        assert re.search(r"in warp \d .* at .*flawed\.cu:\d+", str(caught.value))


@pytest.mark.parametrize("flaw", DEPARTURES)
def test_departure_is_an_error_or_a_warning(flaw):
    kernel, kind = DEPARTURES[flaw]
    with pytest.raises(Fault) as caught:
        run(kernel, flaw)
    assert caught.value.kinds == [kind]
    with pytest.warns(Departure, match=kind) as warned:
        assert torch.equal(run(kernel, flaw, strict=False), run(kernel))
    assert len(warned) == 1
    for seed in SCHEDULES[1:]:
        with pytest.raises(Fault):
            run(kernel, flaw, seed=seed)


def test_departures_are_reported_beside_the_fault_that_ends_the_run():
    with pytest.warns(Departure, match="lane-race"), pytest.raises(Fault, match="race"):
        run(HAND_OVER, "lanes_store_their_own", strict=False)


def test_the_line_named_is_the_line_at_fault():
    lines = SOURCE.read_text().splitlines()
    number = next(n for n, line in enumerate(lines, 1) if "HAS(past_output)" in line)
    with pytest.raises(RuntimeError, match=rf"warp 1 \(lane 0\) .* at flawed\.cu:{number} "):
        run(ORDINARY, "past_output")


@pytest.mark.parametrize("flaw", HOST_FAILURES)
def test_the_process_survives_the_host_code(flaw):
    kernel, words = HOST_FAILURES[flaw]
    with pytest.raises(RuntimeError, match=words):
        run(kernel, flaw)
    assert run(kernel)[0] != -1
