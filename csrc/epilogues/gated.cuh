// The library's gates. SiLU and tanh GELU are both x * sigmoid(linear * x + cubic * x^3), so one
// instance of a kernel serves either, with or without a clamp.
#pragma once

#include "epilogues/scaled.cuh"

namespace nvfp4 {

template <bool kRowFactors>
class Gated : public Scaled<kRowFactors> {
 public:
  static constexpr bool kGated = true;

  struct Params {
    Factor alpha1, alpha2;
    const float* row_factors;
    FloatType output_type;
    float linear, cubic, limit;  // The first two are times -log2(e).
  };

  static Params params(const ScaledProblem& p) {
    constexpr float kGeluLinear = 1.5957691216057308f, kGeluRatio = 0.044715f;  // sqrt(8 / pi)
    const bool gelu = p.activation == Activation::kGeluTanh;
    const float linear = -kLog2e * (gelu ? kGeluLinear : 1.0f);
    return {p.alpha1,      p.alpha2, p.row_factors,
            p.output_type, linear,   gelu ? linear * kGeluRatio : 0,
            p.limit};
  }

  __device__ Gated(const Params& params, float sum_scale, int expert)
      : Scaled<kRowFactors>(sum_scale, params.row_factors, params.output_type),
        params_(params),
        alpha1_(params.alpha1.read(expert)),
        alpha2_(params.alpha2.read(expert)) {}

  __device__ void early(float& x, float& y, float x_row, float y_row) const {
    x = ptx::min_nan(this->scaled(x, x_row, alpha1_), params_.limit);
    y = ptx::min_nan(this->scaled(y, y_row, alpha1_), params_.limit);
    times_sigmoids(x, y, exponent(x), exponent(y), 1.0f);
  }

  __device__ float combine(float early, float up, float row) const {
    const float y = this->scaled(up, row, alpha2_);
    return early * ptx::max_nan(ptx::min_nan(y, params_.limit), -params_.limit);
  }

 private:
  // In this order, a cubic term of zero stays zero however large x is.
  __device__ float exponent(float x) const {
    return x * fmaf(params_.cubic * x, x, params_.linear);
  }

  const Params& params_;
  float alpha1_, alpha2_;
};

}  // namespace nvfp4
