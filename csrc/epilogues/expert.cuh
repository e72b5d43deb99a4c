// The epilogues of an expert's products that have no gate. Each expert has a factor of its own.
#pragma once

#include "epilogues/scaled.cuh"

namespace nvfp4 {

template <bool kRowFactors, class Output, bool kSquaredRelu>
class OfExpert : public Scaled<kRowFactors, Output> {
 public:
  static constexpr bool kGated = false;

  struct Params {
    Factor alpha;
    const float* row_factors;
    FloatType output_type;
  };

  static Params params(const ScaledProblem& p) { return {p.alpha1, p.row_factors, p.output_type}; }

  __device__ OfExpert(const Params& params, float sum_scale, int expert)
      : Scaled<kRowFactors, Output>(sum_scale, params.row_factors, params.output_type),
        alpha_(params.alpha.read(expert)) {}

  struct Column {};
  __device__ Column column(int) const { return {}; }

  __device__ float finish(float sum, float row, Column) const {
    const float x = this->scaled(sum, row, alpha_), positive = ptx::max_nan(x, 0.0f);
    return kSquaredRelu ? positive * positive : x;
  }

 private:
  float alpha_;
};

template <bool kRowFactors>
using SquaredRelu = OfExpert<kRowFactors, uint16_t, true>;

// For the weighted sum over a token's experts.
template <bool kRowFactors>
using Unrounded = OfExpert<kRowFactors, float, false>;
template <bool kRowFactors>
using Rounded = OfExpert<kRowFactors, uint16_t, false>;

}  // namespace nvfp4
