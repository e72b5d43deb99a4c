// PTX ISA, "prefetch" and "cp.async.bulk.prefetch".
// https://docs.nvidia.com/cuda/parallel-thread-execution/#data-movement-and-conversion-instructions-cp-async-bulk-prefetch
#pragma once

#include <cstdint>

namespace nvfp4::ptx {

// Brings a line into L2.
__device__ inline void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Brings a multiple of 16 bytes into L2. Before sm_90 there is no such request.
__device__ inline void cp_async_bulk_prefetch(const void* from, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

}  // namespace nvfp4::ptx
