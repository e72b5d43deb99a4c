// One call, after its arguments have been checked: what every kernel may assume.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace nvfp4 {

// A matrix for each batch. Both addresses and all strides are positive multiples of 16.
struct Operand {
  const void* data;  // Rows of E2M1 codes, two to a byte.
  int64_t row_stride_bytes, batch_stride_bytes;
  const void* scales;  // In the blocks of core/format.h. A batch's blocks are dense, K fastest.
  int64_t scales_batch_stride_bytes;
};

// Multiplies one of the two products: by `value`, and by `*on_device` too unless that is null.
struct Factor {
  const float* on_device = nullptr;
  float value = 1.0f;

  __device__ float read() const { return on_device ? value * *on_device : value; }
};

enum class OutputType : int { kFloat16, kBfloat16 };

// c = silu(alpha1 * a @ b1.T) * (alpha2 * a @ b2.T), for each of l batches.
struct Problem {
  int m, n, k, l;  // Any may be zero. n is a multiple of 8, and k of 64.
  Operand a, b1, b2;
  void* c;  // Dense (l, m, n), at a multiple of 16 bytes.
  OutputType output_type = OutputType::kFloat16;
  Factor alpha1, alpha2;
};

}  // namespace nvfp4
