// The epilogues of an expert's products that have no gate. Each expert has a factor of its own.
#pragma once

#include "epilogues/scaled.cuh"

namespace nvfp4 {

template <class Output, bool kSquaredRelu>
class OfExpert : public Scaled<false, Output> {
 public:
  static constexpr bool kGated = false;

  struct Params {
    Factor alpha;
    FloatType output_type;
  };

  static Params params(const ScaledProblem& p) { return {p.alpha1, p.output_type}; }

  __device__ OfExpert(const Params& params, float sum_scale, int expert)
      : Scaled<false, Output>(sum_scale, nullptr, params.output_type),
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

using SquaredRelu = OfExpert<uint16_t, true>;
using Unrounded = OfExpert<float, false>;  // For the weighted sum over a token's experts.

}  // namespace nvfp4
