// TMA: copies of one box of a tensor map.
// PTX ISA, "Data Movement and Conversion Instructions: Asynchronous copy".
// https://docs.nvidia.com/cuda/parallel-thread-execution/#data-movement-and-conversion-instructions-cp-async-bulk-tensor
#pragma once

#include <cuda.h>

#include "ptx/memory.cuh"

namespace nvfp4::ptx {

// The coordinates of a box in a tensor map, in elements, innermost first.
struct Box {
  uint32_t x, y, z;
};

__device__ inline void prefetch_tensormap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Credits the whole box's bytes to `barrier`. What lies outside the tensor arrives as zeros.
__device__ inline void tma_load(uint32_t destination, const CUtensorMap& map, Box box,
                                uint32_t barrier, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;"
      :
      : "r"(destination), "l"(&map), "r"(box.x), "r"(box.y), "r"(box.z), "r"(barrier),
        "l"(uint64_t(policy))
      : "memory");
}

// Leaves out what lies outside the tensor.
__device__ inline void tma_store(const CUtensorMap& map, Box box, uint32_t source) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
               :
               : "l"(&map), "r"(box.x), "r"(box.y), "r"(box.z), "r"(source)
               : "memory");
}

// Copies from this CTA to another, and credits a barrier there. Both far addresses are mapped.
__device__ inline void bulk_copy_to_peer(uint32_t destination, uint32_t source, uint32_t bytes,
                                         uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(destination), "r"(source), "r"(bytes), "r"(barrier)
      : "memory");
}

__device__ inline void bulk_commit_group() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Returns once this thread's committed stores have read their shared memory.
__device__ inline void bulk_wait_group_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace nvfp4::ptx
