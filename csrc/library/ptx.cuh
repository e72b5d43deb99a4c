// Instructions that only the library uses.
// PTX ISA, "Floating Point Instructions", "cvt" and "cp.async.bulk.prefetch.tensor".
#pragma once

#include "ptx/tma.cuh"

namespace nvfp4::ptx {

__device__ inline uint32_t cvt_bf16x2(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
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

// Brings a box into L2.
__device__ inline void tma_prefetch(const CUtensorMap& map, Box box) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
               :
               : "l"(&map), "r"(box.x), "r"(box.y), "r"(box.z));
}

}  // namespace nvfp4::ptx
