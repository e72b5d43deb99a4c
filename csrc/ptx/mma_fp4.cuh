// The FP4 tensor cores of sm_120 and sm_121. PTX ISA, "Block Scaling for mma.sync".
// https://docs.nvidia.com/cuda/parallel-thread-execution/#warp-level-matrix-instructions-mma
#pragma once

#include <cstdint>

namespace nvfp4::ptx {

// d += a * b, for 16 rows, 8 columns and 64 of K. Lane 4g + q holds:
//
//   a.x, a.y   codes 8q to 8q + 7 of rows g and g + 8       a.z, a.w   the same, 32 further on
//   b.x        codes 8q to 8q + 7 of column g               b.y        the same, 32 further on
//   a_scales   the four scales of row g if q is 0, and of row g + 8 if q is 1
//   b_scales   the four scales of column g if q is 0
__device__ inline void mma_m16n8k64(float4& d, uint4 a, uint2 b, uint32_t a_scales,
                                    uint32_t b_scales) {
  asm volatile(
      "mma.sync.aligned.kind::mxf4nvf4.block_scale.scale_vec::4X.m16n8k64.row.col"
      ".f32.e2m1.e2m1.f32.ue4m3 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, "
      "%10, {0, 0}, %11, {0, 0};"
      : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(a_scales), "r"(b_scales));
}

}  // namespace nvfp4::ptx
