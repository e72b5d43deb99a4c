// What the library's epilogues share: the factors, and the choice of fp16 or bf16.
#pragma once

#include "epilogue/silu.cuh"
#include "library/operation.h"
#include "library/ptx.cuh"

namespace nvfp4 {

// Factors meet a sum one at a time, as on the CPU. Their product might overflow where it does not.
template <bool kRowFactors>
class Scaled {
 public:
  using Row = float;

  __device__ Row row(int64_t index) const {
    return kRowFactors && row_factors_ ? row_factors_[index] : 1.0f;
  }

  __device__ uint32_t pack(float low, float high) const {
    // Rounding both ways is cheaper than a branch for each pair.
    const uint32_t wide = ptx::cvt_bf16x2(low, high), fine = ptx::cvt_f16x2(low, high);
    return ptx::lop3_select(bfloat16_ ? ~0u : 0, wide, fine);
  }

 protected:
  __device__ Scaled(float sum_scale, const float* row_factors, OutputType output_type)
      : sum_scale_(sum_scale),
        row_factors_(row_factors),
        bfloat16_(output_type == OutputType::kBfloat16) {}

  __device__ float scaled(float sum, Row row, float alpha) const {
    return sum * sum_scale_ * row * alpha;
  }

  float sum_scale_;
  const float* row_factors_;
  bool bfloat16_;
};

}  // namespace nvfp4
