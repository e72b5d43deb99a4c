// No gate: each sum is an output. A kernel's two accumulators are then neighbouring columns of c.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "epilogues/scaled.cuh"

namespace nvfp4 {

template <bool kRowFactors>
class Linear : public Scaled<kRowFactors> {
 public:
  static constexpr bool kGated = false;

  struct Params {
    Factor alpha;
    const float* row_factors;
    const uint16_t* bias;
    FloatType output_type;
    bool alpha_by_column;
  };

  static Params params(const ScaledProblem& p) {
    return {p.alpha1, p.row_factors, static_cast<const uint16_t*>(p.bias), p.output_type,
            p.alpha_by_column};
  }

  __device__ Linear(const Params& params, float sum_scale, int /*expert*/)
      : Scaled<kRowFactors>(sum_scale, params.row_factors, params.output_type),
        params_(params),
        alpha_(params.alpha.read()) {}

  struct Column {
    float alpha, bias;
  };

  // What is particular to a column of c, which must exist.
  __device__ Column column(int index) const {
    return {params_.alpha_by_column ? params_.alpha.read(index) : alpha_, bias(index)};
  }

  __device__ float finish(float sum, float row, Column column) const {
    return this->scaled(sum, row, column.alpha) + column.bias;
  }

  // A bias, from its bits.
  __device__ float widened(uint16_t bits) const {
    return this->bfloat16_ ? __bfloat162float(__ushort_as_bfloat16(bits))
                           : __half2float(__ushort_as_half(bits));
  }

 private:
  __device__ float bias(int index) const {
    if (!params_.bias) return -0.0f;  // Adding this changes nothing, not even the sign of a zero.
    return widened(params_.bias[index]);
  }

  const Params& params_;
  float alpha_;
};

}  // namespace nvfp4
