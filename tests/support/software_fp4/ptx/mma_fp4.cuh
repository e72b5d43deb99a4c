// Stands in for ptx/mma_fp4.cuh, so that Hopper can run the rest of the GeForce kernel as it is.
#pragma once

#include "core/decode.cuh"
#include "ptx/mma.cuh"

namespace nvfp4::ptx {

// Each lane decodes its own codes. Both operands then have K in the same wrong order, which is
// right.
__device__ inline void mma_m16n8k64(float4& d, uint4 a, uint2 b, uint32_t a_scales,
                                    uint32_t b_scales) {
  const uint32_t quad = threadIdx.x % 32 / 4 * 4;
  const auto decode = [&](uint32_t codes, uint32_t scales, uint32_t holder, int half) {
    const uint32_t bytes = __shfl_sync(0xffffffff, scales, holder) & 0x7F7F7F7F;
    return ToFloat16::word(codes, ToFloat16::scales(bytes >> 16 * half), threadIdx.x & 2);
  };
  float4 sum = {};
  for (int half : {0, 1}) {
    const uint4 upper = decode(half ? a.z : a.x, a_scales, quad, half);
    const uint4 lower = decode(half ? a.w : a.y, a_scales, quad + 1, half);
    const uint4 column = decode(half ? b.y : b.x, b_scales, quad, half);
    mma_m16n8k16<__half>(sum, {upper.x, lower.x, upper.y, lower.y}, column.x, column.y);
    mma_m16n8k16<__half>(sum, {upper.z, lower.z, upper.w, lower.w}, column.z, column.w);
  }
  constexpr float kScale = Nvfp4::kSumScale;
  d = {fmaf(sum.x, kScale, d.x), fmaf(sum.y, kScale, d.y), fmaf(sum.z, kScale, d.z),
       fmaf(sum.w, kScale, d.w)};
}

}  // namespace nvfp4::ptx
