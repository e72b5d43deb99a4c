// The geometry of NVFP4 and of its blocked scales.
#pragma once

#include <cuda_runtime_api.h>

namespace nvfp4 {

// A scale block holds the 4 scales of 64 codes for each of 128 rows: one 32-bit word a row.
inline constexpr int kScaleBlockRows = 128;
inline constexpr int kScaleBlockK = 64;
inline constexpr int kScaleBlockBytes = 512;

// Where a row's word lies in its scale block.
__host__ __device__ constexpr int scale_word_offset(unsigned row) {
  return row % 32 * 16 + row % kScaleBlockRows / 32 * 4;
}

// For x >= 1. This form cannot overflow.
__host__ __device__ constexpr int ceil_div(int x, int y) { return (x - 1) / y + 1; }

}  // namespace nvfp4
