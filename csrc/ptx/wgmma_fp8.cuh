// Hopper's warpgroup MMA on E4M3, with A in registers. The rest of the family is in wgmma.cuh.
// PTX ISA, "wgmma.mma_async".
// https://docs.nvidia.com/cuda/parallel-thread-execution/#asynchronous-warpgroup-level-matrix-instructions-wgmma-mma
#pragma once

#include "ptx/wgmma.cuh"

namespace nvfp4::ptx {

#define NVFP4_LIST_80 NVFP4_LIST_72 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define NVFP4_SUMS_80 NVFP4_SUMS_72, NVFP4_EIGHT(72)

#define NVFP4_WGMMA_FP8(n, sums, inputs)                                                      \
  if constexpr (kSums == sums)                                                                \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 {" NVFP4_LIST_##sums \
               "}, " inputs ", 1, 1;"                                                         \
               : NVFP4_SUMS_##sums                                                            \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(int{kAdds}))

// d = a @ b.T (+ d) over 32 of K. It adds with about 14 significant bits, not fp32's 24.
template <bool kAdds, int kSums>
__device__ void wgmma_e4m3(float (&d)[kSums], uint4 a, uint64_t b) {
  static_assert(kSums == 32 || kSums == 48 || kSums == 56 || kSums == 64 || kSums == 80);
  NVFP4_WGMMA_FP8(64, 32, "{%32,%33,%34,%35}, %36, %37");
  NVFP4_WGMMA_FP8(96, 48, "{%48,%49,%50,%51}, %52, %53");
  NVFP4_WGMMA_FP8(112, 56, "{%56,%57,%58,%59}, %60, %61");
  NVFP4_WGMMA_FP8(128, 64, "{%64,%65,%66,%67}, %68, %69");
  NVFP4_WGMMA_FP8(160, 80, "{%80,%81,%82,%83}, %84, %85");
}

#undef NVFP4_WGMMA_FP8

}  // namespace nvfp4::ptx
