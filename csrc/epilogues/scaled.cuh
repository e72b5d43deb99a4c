// What the library's epilogues share: the factors, and the type of the output.
#pragma once

#include "core/scaled_problem.h"
#include "epilogues/silu.cuh"
#include "ptx/math_library.cuh"

namespace nvfp4 {

// Factors meet a sum one at a time, as on the CPU. Their product might overflow where it does not.
// Output_ is uint16_t for fp16 and bf16 alike, or float for outputs that are still to be added up.
template <bool kRowFactors, class Output_ = uint16_t>
class Scaled {
 public:
  using Problem = ScaledProblem;
  using Output = Output_;
  using Row = float;

  __device__ Row row(int64_t index) const {
    return kRowFactors && row_factors_ ? row_factors_[index] : 1.0f;
  }

  __device__ uint32_t pack(float low, float high) const {
    // Rounding both ways is cheaper than a branch for each pair.
    const uint32_t wide = ptx::cvt_bf16x2(low, high), fine = ptx::cvt_f16x2(low, high);
    return ptx::lop3_select(bfloat16_ ? ~0u : 0, wide, fine);
  }

  template <int kCount>
  __device__ void store(uint16_t* to, const float (&values)[kCount]) const {
    store_16_bit(*this, to, values);
  }

  template <int kCount>
  __device__ void store(float* to, const float (&v)[kCount]) const {
    if constexpr (kCount == 1) *to = v[0];
    if constexpr (kCount == 2) *reinterpret_cast<float2*>(to) = {v[0], v[1]};
    if constexpr (kCount == 4) *reinterpret_cast<float4*>(to) = {v[0], v[1], v[2], v[3]};
  }

 protected:
  __device__ Scaled(float sum_scale, const float* row_factors, FloatType output_type)
      : sum_scale_(sum_scale),
        row_factors_(row_factors),
        bfloat16_(output_type == FloatType::kBfloat16) {}

  __device__ float scaled(float sum, Row row, float alpha) const {
    return sum * sum_scale_ * row * alpha;
  }

  float sum_scale_;
  const float* row_factors_;
  bool bfloat16_;
};

}  // namespace nvfp4
