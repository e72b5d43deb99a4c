// Stands in for ptx/wgmma_fp8.cuh. See wgmma.cuh beside it. It adds in fp32, as the real one does
// not.
#pragma once

#include <cuda_fp8.h>

#include "ptx/wgmma.cuh"

namespace nvfp4::ptx {

// The low or the high two of four E4M3 values, as fp16.
__device__ inline uint32_t widened(uint32_t four, int half) {
  const __half2_raw two = __nv_cvt_fp8x2_to_halfraw2(four >> 16 * half, __NV_E4M3);
  return two.x | uint32_t{two.y} << 16;
}

// A lane has the values 4c to 4c + 3 of each 16, in a as in b. So the first two of those make one
// 16-bit MMA, and the last two another.
template <bool kAdds, int kSums>
__device__ void wgmma_e4m3(float (&d)[kSums], uint4 bytes, uint64_t b) {
  for (float& sum : d) sum = kAdds ? sum : 0;
#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    const uint4 a{widened(bytes.x, half), widened(bytes.y, half), widened(bytes.z, half),
                  widened(bytes.w, half)};
    wgmma_of<__half>(d, a, b, [half](uint32_t four) { return widened(four, half); });
  }
}

}  // namespace nvfp4::ptx
