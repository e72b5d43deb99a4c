// A Problem with all that the library's epilogues take.
#pragma once

#include <cmath>

#include "core/format.h"
#include "core/problem.h"

namespace nvfp4 {

// The bytes of blocked scales for an operand, padding included.
inline int64_t blocked_scale_bytes(int64_t rows, int64_t k) {
  return (rows + kScaleBlockRows - 1) / kScaleBlockRows * ((k + kScaleBlockK - 1) / kScaleBlockK) *
         kScaleBlockBytes;
}

// Multiplies a product: by `value`, and by a float in device memory unless `on_device` is null.
struct Factor {
  const float* on_device = nullptr;  // One for each expert, where there are experts.
  float value = 1.0f;

  __device__ float read(int index = 0) const {
    return on_device ? value * on_device[index] : value;
  }
};

// Where a kernel writes NVFP4 tokens: dense codes, blocked scales, and a factor for each row.
struct EncodedTokens {
  uint2* codes;
  uint8_t* scales;
  float* row_factors;
};

enum class FloatType : int { kFloat16, kBfloat16, kFloat32 };
enum class Activation : int { kSilu, kGeluTanh };

// With x = (a @ b1.T * row_factors) * alpha1, and y likewise from b2 and alpha2:
//   gated:   c = activation(min(x, limit)) * clamp(y, -limit, limit)
//   linear:  c = x + bias, and b2 is a copy of b1
// If the tokens are 16-bit, a.data holds them and a.scales is null.
struct ScaledProblem : Problem {
  FloatType output_type = FloatType::kFloat16;
  Factor alpha1, alpha2;
  const float* row_factors = nullptr;  // One for each row of NVFP4 tokens, or null.
  Activation activation = Activation::kSilu;
  float limit = INFINITY;
  const void* bias = nullptr;    // n values of the output's type, or null.
  bool alpha_by_column = false;  // If linear: alpha1 has a float for each column of c.

  // If the epilogue encodes c for the next product: where to, and under which factor for each
  // expert.
  EncodedTokens next_tokens = {};
  const float* next_factors = nullptr;
};

}  // namespace nvfp4
