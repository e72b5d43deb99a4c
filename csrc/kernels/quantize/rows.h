// What both quantising kernels read.
#pragma once

#include "host/calls.h"

namespace nvfp4 {

// Rows of fp16 or bf16, k a multiple of 16. Every row starts at a multiple of 16 bytes.
struct Rows {
  const void* data;
  int64_t row_stride_bytes;
  int rows, k;

  explicit Rows(const QuantizeCall& call)
      : data(call.x), row_stride_bytes(call.x_stride), rows(call.rows), k(call.k) {}
};

}  // namespace nvfp4
