// Plans that turn 16-bit activations into NVFP4. Like the GEMM's, they launch nothing.
#pragma once

#include <cstdint>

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
int64_t blocked_scale_bytes(int64_t rows, int64_t k);

// Writes dense `codes` and blocked `scales`, their padding as zeros.
Plan plan_quantize(const Activations& x, Factor global_scale, void* codes, void* scales);

// Raises `*global_scale`, which must start as zero, to the value that maps the largest finite
// magnitude in x to the largest NVFP4 value.
Plan plan_dynamic_scale(const Activations& x, float* global_scale);

}  // namespace nvfp4
