// Small kernels that are right until the settings name one of their flaws.
#include <cassert>
#include <cstdlib>
#include <stdexcept>

#include "tensor_memory.cuh"

// A flaw is known by a hash of its name, so that one build serves for all.
constexpr u32 hash(const char* name) { return *name ? *name + 31 * hash(name + 1) : 0; }
#define HAS(name) (flaw == std::integral_constant<u32, hash(#name)>::value)

using Core = Tensor<1>;

// Warp 4 loads and multiplies, twice over in one stage. Warps 0 to 3 read the result.
__global__ void pipeline(u32 flaw, const u8* input, u32* output) {
  __shared__ alignas(1024) u8 stage[4096];
  __shared__ u64 barriers[3];
  __shared__ u32 allocated;
  const u32 warp = threadIdx.x / 32, tile = shared_address(stage);
  const u32 full = shared_address(barriers), empty = full + 8, done = full + 16;
  const u32 columns = HAS(odd_allocation) ? 48 : 32;
  if (threadIdx.x == 0) {
    init(full, HAS(too_many_arrivals_expected) ? 2 : 1), init(empty, 1);
    if (!HAS(mbarrier_not_initialised)) init(done, 1);
    if (HAS(store_over_mbarrier)) barriers[0] = 0;
    if (HAS(no_proxy_fence)) stage[0] = 0;
  }
  if (HAS(alloc_result_read_early) && warp == 0)
    output[0] = *static_cast<volatile u32*>(&allocated);
  if (HAS(other_word_read_early) && warp == 0) output[0] = *reinterpret_cast<volatile u32*>(stage);
  if (warp == 0 && !HAS(no_barrier_after_alloc)) Core::allocate(&allocated, columns);
  __syncthreads();
  if (warp == 0 && HAS(no_barrier_after_alloc)) Core::allocate(&allocated, 512);
  const u32 d = HAS(alloc_result_unread) || HAS(no_barrier_after_alloc)
                    ? 0
                    : *static_cast<volatile u32*>(&allocated);

  if (threadIdx.x == 128) {
    const u64 matrix =
        tile / 16 | 8ull << 16 | 16ull << 32 | (HAS(descriptor_version) ? 0 : 1ull << 46);
    const u32 shape = 0x08020480 | (HAS(transposed_operand) ? 1 << 15 : 0);
    for (int k = 0; k < 2; ++k) {
      if (k && !HAS(stage_overwritten)) wait(empty);
      arrive(full, HAS(too_many_bytes_expected) ? 4112 : HAS(too_few_bytes_expected) ? 2048 : 4096);
      bulk_load(tile, input, 2048, full);
      bulk_load(tile + 2048,
                input + (HAS(copy_past_tensor)  ? 2064
                         : HAS(copy_misaligned) ? 8
                                                : 0),
                2048, full);
      if (!HAS(no_wait_for_load)) wait(full, HAS(stale_parity) ? 0 : k);
      if (!HAS(scales_not_copied))
        Core::copy_scales(d + (HAS(unallocated_columns) ? 32 : 16), matrix);
      if (HAS(copies_overlap)) Core::copy_scales(d + 16, matrix);
      Core::mma(d, matrix, matrix, shape, d + 16, d + (HAS(odd_scale_column) ? 17 : 16),
                k || HAS(accumulator_not_cleared));
      if (HAS(scales_overwritten)) Core::copy_scales(d + 16, matrix);
      if (HAS(accumulators_overlap)) Core::mma(d + 4, matrix, matrix, shape, d + 16, d + 16, 0);
      if (k == 0) Core::commit(empty);
    }
    Core::commit(done);
  } else if (warp < 4) {
    if (HAS(waiter_may_be_lapped)) wait(full);
    if (HAS(poll_without_loop)) {
      try_wait(done, 0);
    } else if (HAS(uniform_poll)) {
      PTX("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra.uni "
          "again; }" ::"r"(done));
    } else {
      wait(done);
    }
    if (!HAS(no_fence_after_wait)) fence_after();
    const u32 quarter = HAS(lanes_of_another_warp) ? 0 : HAS(lane_past_128) ? warp + 4 : warp;
    const u32 lane = 32 * quarter + (HAS(lanes_of_two_warps) ? 16 : 0);
    output[threadIdx.x] = load_cell(d + (lane << 16) + (HAS(lanes_disagree) ? threadIdx.x % 2 : 0));
    if (!HAS(no_wait_for_tmem_load)) wait_for_loads();
    if (!HAS(no_fence_before_barrier)) fence_before();
  }
  if (!HAS(no_barrier_before_dealloc)) __syncthreads();
  fence_after();
  if (threadIdx.x < (HAS(dealloc_by_one_thread) ? 1 : 32) && !HAS(never_freed)) {
    Core::free(d, HAS(no_barrier_after_alloc) || HAS(wrong_size_freed) ? 512 : columns);
  }
}

// Each CTA of a pair hands a word to the other, which sends it on to global memory.
__global__ void exchange(u32 flaw, const u8* input, u32* output) {
  __shared__ alignas(16) u32 words[4];
  __shared__ u64 sent;
  const u32 peer = blockIdx.x ^ (HAS(no_such_cta) ? 2 : 1), mbarrier = shared_address(&sent);
  const u32 remote_words = in_cta(shared_address(words), peer), remote = in_cta(mbarrier, peer);
  if (!HAS(init_after_barrier)) init(mbarrier, 1);
  if (HAS(peer_not_started)) PTX("st.shared::cluster.u32 [%0], 1;" ::"r"(remote_words));
  if (!HAS(init_not_published)) PTX("fence.mbarrier_init.release.cluster;" ::);
  PTX("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::);
  if (HAS(init_after_barrier)) init(mbarrier, 1);
  if (HAS(peer_exits_early) && blockIdx.x == 1) return;

  PTX("st.shared::cluster.v4.u32 [%0], {%1, %1, %1, %1};" ::"r"(remote_words), "r"(u32{input[0]}));
  if (HAS(relaxed_arrival)) {
    PTX("mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [%0];" ::"r"(remote));
  } else if (HAS(arrival_at_cta_scope)) {
    PTX("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(remote));
  } else {
    PTX("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0], %1;" ::"r"(remote),
        "r"(1 + HAS(too_many_arrivals)));
  }
  if (HAS(arrival_in_unseen_phase))
    PTX("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(remote));
  wait(HAS(wait_on_peer) ? remote : mbarrier);
  proxy_fence();
  bulk_store(output + 4 * blockIdx.x, shared_address(words), sizeof words);
  if (HAS(source_overwritten)) PTX("st.shared.u32 [%0], 0;" ::"r"(shared_address(words)));
  if (!HAS(exit_during_store)) finish_stores();
}

// One lane of warp 0 passes a word to warp 1.
__global__ void hand_over(u32 flaw, const u8* input, u32* output) {
  __shared__ u32 word;
  __shared__ u64 sent;
  const u32 mbarrier = shared_address(&sent), lane = threadIdx.x % 32;
  if (threadIdx.x == 0) init(mbarrier, 1);
  if (!HAS(no_barrier_after_init)) __syncthreads();
  if (threadIdx.x < 32) {
    if (lane == 5 || HAS(every_lane_stores) || HAS(lanes_store_their_own)) {
      word = input[0] + (HAS(lanes_store_their_own) ? lane : 0);
    }
    if (lane == 5) arrive(mbarrier);
  } else {
    wait(mbarrier);
    output[lane] = word;
  }
}

__global__ void ordinary(u32 flaw, u8* input, u32* output) {
  __shared__ volatile u32 flag;
  __shared__ u32 shared_word;
  extern __shared__ u32 words[];
  const u32 i = threadIdx.x;
  if (!HAS(no_wait_for_earlier_grid)) PTX("griddepcontrol.wait;" ::);
  if (i == 0 || HAS(all_store_one_value) || HAS(all_store_two_values)) {
    flag = 0;
    shared_word = HAS(all_store_two_values) ? i / 32 : 0;
  }
  if (!HAS(shared_not_written)) words[i + HAS(past_shared)] = input[i];
  __syncthreads();
  u32 sum = words[i ^ 32] + shared_word;
  if (!HAS(no_block_barrier)) __syncthreads();
  words[i] = sum;
  if (!HAS(no_warp_barrier)) __syncwarp();
  sum += words[i ^ 1];

  PTX("barrier.cluster.arrive;" ::);
  const bool waits_late = HAS(late_wait_without_cluster) && i < 32;
  if (!waits_late) PTX("barrier.cluster.wait;" ::);
  if (i == 63 && !HAS(flag_never_set)) flag = 1;
  while (!flag) continue;
  if (waits_late) PTX("barrier.cluster.wait;" ::);
  if (HAS(endless_loop) && i == 0)
    for (;;) PTX("nanosleep.u32 1;" ::);
  if (HAS(barriers_differ)) PTX("bar.sync %0, 64;" ::"r"(1 + i / 32));
  if (HAS(barrier_counts_differ)) PTX("bar.sync 1, %0;" ::"r"(96 - i / 32 * 32));
  if (HAS(unknown_instruction)) PTX("pmevent 1;" ::);
  if (HAS(unknown_qualifier)) PTX("prmt.b32.rc8 %0, %0, %0, %0;" : "+r"(sum) :);
  if (HAS(unknown_register)) PTX("mov.u32 %0, %%pm0;" : "=r"(sum) :);
  if (HAS(input_written)) input[i] = 0;
  if (HAS(store_misaligned)) PTX("st.global.u32 [%0 + 2], 0;" ::"l"(output));
  assert(!HAS(device_assertion));
  output[i + 96 * HAS(past_output)] = sum;
}

ENTRY(u8* input, const int64_t* settings, u32* output) {
  const u32 flaw = settings[1];
  if (HAS(host_aborts)) std::abort();
  if (HAS(host_exits)) std::exit(3);
  if (HAS(host_throws)) throw std::runtime_error("the host's own words");
  assert(!HAS(host_assertion));
  int driver = 0;  // CUTLASS asks this for each tensor map.
  assert(cudaDriverGetVersion(&driver) == cudaSuccess && driver >= 12080);
  if (settings[0] == 0) launch(pipeline, 1, 1, 160, 0, flaw, input, output);
  if (settings[0] == 1)
    launch(exchange, HAS(grid_not_in_clusters) ? 3 : 2, 2, 1, 0, flaw, input, output);
  if (settings[0] == 3) launch(hand_over, 1, 1, 64, 0, flaw, input, output);
  if (settings[0] == 2) {
    cudaLaunchAttribute dependent = {cudaLaunchAttributeProgrammaticStreamSerialization};
    dependent.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config = {1,
                                       HAS(too_many_threads) ? 1056 : 64,
                                       HAS(shared_not_opted_in) ? 65536u : 256u,
                                       nullptr,
                                       &dependent,
                                       1};
    cudaLaunchKernelEx(&config, ordinary, flaw, input, output);
  }
}
