// sm_80's tensor cores and asynchronous copies. PTX ISA, "mma" and "cp.async".
// https://docs.nvidia.com/cuda/parallel-thread-execution/#warp-level-matrix-instructions-mma
#pragma once

#include <cuda_fp16.h>

#include "ptx/memory.cuh"

namespace nvfp4::ptx {

#define NVFP4_MMA(types)                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types               \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w)                 \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))

template <class Element>
__device__ void mma_m16n8k16(float4& d, uint4 a, uint32_t b0, uint32_t b1) {
  if (std::is_same_v<Element, __half>) NVFP4_MMA("f16.f16");
  if (!std::is_same_v<Element, __half>) NVFP4_MMA("bf16.bf16");
}

// Copies 16 or 4 bytes, or writes zeros and reads nothing unless `real`.
template <class T>
__device__ void cp_async(T& to, const char* from, bool real) {
  const uint32_t at = shared_address(&to), bytes = real ? sizeof to : 0;
  if (sizeof to == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(at), "l"(from), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(at), "l"(from), "r"(bytes)
                 : "memory");
  }
}

// The same for 16 bytes that L2 need not keep. It does nothing unless `wanted`.
//
// Where `to` is a sum with a uniform term, ptxas before 13.4 may make an illegal instruction of the
// hint (github.com/IST-DASLab/marlin/issues/44). So it must be no such sum, and the hint is given
// only on Hopper, whose machine code the tests read and run.
__device__ inline void cp_async_once(uint32_t to, const char* from, bool real, bool wanted = true) {
  constexpr auto kPolicy = uint64_t(CachePolicy::kEvictFirst);
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global"
#if __CUDA_ARCH__ == 900
      ".L2::cache_hint [%0], [%1], 16, %2, %4; }"
#else
      " [%0], [%1], 16, %2; }"
#endif
      :
      : "r"(to), "l"(from), "r"(real ? 16 : 0), "r"(uint32_t{wanted}), "l"(kPolicy)
      : "memory");
}

__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
__device__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace nvfp4::ptx
