// The loads and barrier operations through which the two CTAs of a tcgen05 pair work as one.
// PTX ISA, "cp.async.bulk.tensor" (.cta_group), "cp.async.bulk.prefetch.tensor" and "mbarrier".
// https://docs.nvidia.com/cuda/parallel-thread-execution/#data-movement-and-conversion-instructions-cp-async-bulk-tensor
#pragma once

#include <cuda.h>

#include <cstdint>

#include "ptx/tcgen05.cuh"
#include "ptx/tma.cuh"

namespace nvfp4::ptx {

__device__ inline void tma_prefetch_l2(const CUtensorMap& map, Box box, CachePolicy policy) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], %4;"
               :
               : "l"(&map), "r"(box.x), "r"(box.y), "r"(box.z), "l"(uint64_t(policy))
               : "memory");
}

// Loads into this CTA and credits the whole box to `barrier`, which may be in either of the pair.
__device__ inline void tma_load_pair(uint32_t destination, const CUtensorMap& map, Box box,
                                     uint32_t barrier, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.cta_group::2.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;"
      :
      : "r"(destination), "l"(&map), "r"(box.x), "r"(box.y), "r"(box.z), "r"(barrier),
        "l"(uint64_t(policy))
      : "memory");
}

// Loads into both CTAs and credits both copies to the one `barrier`.
__device__ inline void tma_multicast_pair(uint32_t destination, const CUtensorMap& map, Box box,
                                          uint32_t barrier, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.cta_group::2.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;"
      :
      : "r"(destination), "l"(&map), "r"(box.x), "r"(box.y), "r"(box.z), "r"(barrier),
        "h"(kBothCtas), "l"(uint64_t(policy))
      : "memory");
}

// Arrives on a mapped barrier and orders no memory: a release at this scope would cost a GPU-wide
// fence. Between the two tcgen05 fences it still hands TMEM over.
__device__ inline void mbarrier_arrive_relaxed_cluster(uint32_t barrier) {
  asm volatile("mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [%0];" ::"r"(barrier)
               : "memory");
}

// Makes such an arrival, if it follows, release this thread's writes to its CTA's shared memory.
__device__ inline void fence_release_shared_cluster() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}

// As mbarrier_wait, for a barrier that the other CTA signals. It acquires shared memory alone: a
// full acquire at this scope would invalidate L1 on every call. The time limit, CUTLASS's 10 ms,
// lets the warp sleep until the phase ends.
__device__ inline void mbarrier_wait_cluster(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred ended;\n"
      "again: mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 ended, [%0], %1, 10000000;\n"
      "@!ended bra again; }\n"
      "fence.acquire.sync_restrict::shared::cluster.cluster;"
      :
      : "r"(barrier), "r"(parity)
      : "memory");
}

}  // namespace nvfp4::ptx
