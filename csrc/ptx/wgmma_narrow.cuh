// The narrowest wgmma, which only the library uses. See wgmma.cuh.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#asynchronous-warpgroup-level-matrix-instructions-wgmma-mma
#pragma once

#include "ptx/wgmma.cuh"

namespace nvfp4::ptx {

#define NVFP4_LIST_4 "%0,%1,%2,%3"
#define NVFP4_SUMS_4 NVFP4_FOUR(0)

template <class Element>
__device__ void wgmma(float (&d)[4], uint4 a, uint64_t b) {
  constexpr int kSums = 4;
  constexpr bool kHalf = std::is_same_v<Element, __half>;
  NVFP4_WGMMA(8, 4, "{%4,%5,%6,%7}, %8");
}

}  // namespace nvfp4::ptx
