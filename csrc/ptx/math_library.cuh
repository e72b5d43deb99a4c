// Arithmetic that only the library uses.
// PTX ISA, "Floating Point Instructions" and "cvt".
// https://docs.nvidia.com/cuda/parallel-thread-execution/#floating-point-instructions
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

namespace nvfp4::ptx {

__device__ inline uint32_t cvt_bf16x2(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Rounds to nearest, and saturates. The first value goes to the lowest byte.
__device__ inline uint32_t cvt_e4m3x4(__half2 low, __half2 high) {
  uint32_t four;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f16x2 low, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f16x2 high, %2; mov.b32 %0, {low, high}; }"
      : "=r"(four)
      : "r"(reinterpret_cast<const uint32_t&>(low)), "r"(reinterpret_cast<const uint32_t&>(high)));
  return four;
}

// Four of the bytes of `low` and `high`, by the low nibbles of `selector`, each below 8. Unlike
// __byte_perm, it spends no instruction on making sure of that.
__device__ inline uint32_t prmt(uint32_t low, uint32_t high, uint32_t selector) {
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(low) : "r"(low), "r"(high), "r"(selector));
  return low;
}

// Unlike fminf and fmaxf, these two keep a NaN.
__device__ inline float min_nan(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

__device__ inline float max_nan(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

}  // namespace nvfp4::ptx
