// Special functions, conversions, and a logic instruction that the compiler would split up.
// PTX ISA, "Floating Point Instructions", "cvt" and "lop3".
// https://docs.nvidia.com/cuda/parallel-thread-execution/#floating-point-instructions
#pragma once

#include <cstdint>

namespace nvfp4::ptx {

// 2^x within 2 ulp.
__device__ inline float ex2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// 1 / x within 1 ulp.
__device__ inline float rcp_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline uint32_t cvt_f16x2(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// The bits of `ones` where `mask` is set, and those of `zeros` elsewhere.
__device__ inline uint32_t lop3_select(uint32_t mask, uint32_t ones, uint32_t zeros) {
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(ones) : "r"(ones), "r"(zeros), "r"(mask));
  return ones;
}

}  // namespace nvfp4::ptx
