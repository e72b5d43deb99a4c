// Plans that turn 16-bit activations into NVFP4. Like the GEMM's, they launch nothing.
#pragma once

#include <cstdint>

#include "core/format.h"
#include "library/operation.h"

namespace nvfp4 {

// Rows of fp16 or bf16, k a multiple of 16. Every row starts at a multiple of 16 bytes.
struct Activations {
  const void* data;
  int64_t row_stride_bytes;
  int rows, k;
  bool bfloat16;
};

// The bytes of blocked scales for an operand, padding included.
inline int64_t blocked_scale_bytes(int64_t rows, int64_t k) {
  return (rows + kScaleBlockRows - 1) / kScaleBlockRows * ((k + kScaleBlockK - 1) / kScaleBlockK) *
         kScaleBlockBytes;
}

// Writes dense `codes` and blocked `scales`, their padding as zeros.
Plan plan_quantize(const Activations& x, Factor global_scale, void* codes, void* scales);

// Likewise, under a global scale for each row, which it writes to `row_factors`. That is the larger
// of `*fixed1` and `*fixed2` if it is positive, and else the row's own. Either may be null.
Plan plan_quantize_tokens(const Activations& x, const float* fixed1, const float* fixed2,
                          void* codes, void* scales, float* row_factors);

}  // namespace nvfp4
