// One call, after its arguments have been checked: what every kernel may assume.
#pragma once

#include <cstdint>

namespace nvfp4 {

// A matrix for each batch. Both addresses and all strides are positive multiples of 16.
struct Operand {
  const void* data;  // Rows of E2M1 codes, two to a byte.
  int64_t row_stride_bytes, batch_stride_bytes;
  const void* scales;  // In the blocks of core/format.h. A batch's blocks are dense, K fastest.
  int64_t scales_batch_stride_bytes;
};

// c = silu(a @ b1.T) * (a @ b2.T), for each of l batches.
struct Problem {
  int m, n, k, l;  // Any may be zero. n is a multiple of 8, and k of 64.
  Operand a, b1, b2;
  void* c;  // Dense (l, m, n), at a multiple of 16 bytes.
};

}  // namespace nvfp4
