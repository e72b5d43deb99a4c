// sm_80's tensor cores and asynchronous copies. PTX ISA, "mma" and "cp.async".
#pragma once

#include <cuda_fp16.h>

#include <type_traits>

#include "ptx/memory.cuh"

namespace nvfp4::ptx {

#define NVFP4_MMA(type)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type             \
      ".f32"                                                             \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w)                       \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))

template <class Element>
__device__ void mma_m16n8k16(float4& d, uint4 a, uint2 b) {
  if constexpr (std::is_same_v<Element, __half>) {
    NVFP4_MMA("f16");
  } else {
    NVFP4_MMA("bf16");
  }
}

// The compiler would take this sum apart, into three instructions.
__device__ inline const char* mad_wide(uint32_t row, uint32_t stride, const char* base) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(base) : "r"(row), "r"(stride));
  return base;
}

__device__ inline void cp_async_if(bool wanted, uint4& to, const char* from) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; "
      "}"
      :
      : "r"(shared_address(&to)), "l"(from), "r"(+wanted)
      : "memory");
}

// Both write zeros, and read nothing, unless `real`.
__device__ inline void cp_async(uint4& to, const char* from, bool real) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(&to)), "l"(from), "r"(real ? 16 : 0)
               : "memory");
}

__device__ inline void cp_async(uint32_t& to, const char* from, bool real) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
               :
               : "r"(shared_address(&to)), "l"(from), "r"(real ? 4 : 0)
               : "memory");
}

__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
__device__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace nvfp4::ptx
