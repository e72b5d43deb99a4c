// From two fp32 sums to one 16-bit output: the factors, SiLU, the product and the rounding.
#pragma once

#include "core/problem.h"
#include "ptx/math.cuh"

namespace nvfp4 {

// An output is a gate times an up sum. The gate can be worked out before the up sum exists.
class Silu {
 public:
  struct Params {
    Factor alpha1, alpha2;
    OutputType output_type;
  };
  static Params params(const Problem& p) { return {p.alpha1, p.alpha2, p.output_type}; }

  // Reads the factors from device memory, so it must follow griddepcontrol.wait. `sum_scale` undoes
  // a power of two that the kernel's sums carry.
  __device__ explicit Silu(const Params& params, float sum_scale = 1.0f)
      : bfloat16_(params.output_type == OutputType::kBfloat16) {
    const float alpha1 = params.alpha1.read() * sum_scale;
    to_exponent_ = alpha1 * -1.4426950408889634f;  // -log2(e)
    both_factors_ = alpha1 * (params.alpha2.read() * sum_scale);
  }

  // Turns each of two gate sums into silu(alpha1 * sum) * alpha2, to a few ulp. A sigmoid through
  // tanh.approx would be cheaper, but its error is absolute and swamps the negative tail.
  //
  // One reciprocal serves both. Exponentials of -|x| keep each denominator in [1, 2], so their
  // product cannot overflow, and saturation turns a NaN into 0 so that it cannot reach the other.
  __device__ void early(float& x, float& y) const {
    const float tx = x * to_exponent_, ty = y * to_exponent_;
    const float ex = __saturatef(ptx::ex2_approx(-fabsf(tx)));
    const float ey = __saturatef(ptx::ex2_approx(-fabsf(ty)));
    const float common = both_factors_ * ptx::rcp_approx((1.0f + ex) * (1.0f + ey));
    x = (tx > 0.0f ? x * ex : x) * fmaf(common, ey, common);
    y = (ty > 0.0f ? y * ey : y) * fmaf(common, ex, common);
  }

  __device__ float combine(float early, float up) const { return early * up; }

  // Rounds two outputs to nearest, in the output's type.
  __device__ uint32_t pack(float low, float high) const {
    return bfloat16_ ? ptx::cvt_bf16x2(low, high) : ptx::cvt_f16x2(low, high);
  }

 private:
  float to_exponent_, both_factors_;
  bool bfloat16_;
};

}  // namespace nvfp4
