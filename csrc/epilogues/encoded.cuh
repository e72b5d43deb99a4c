// Makes another epilogue's outputs the NVFP4 tokens of the next product.
//
// They are rounded to 16 bits first. So the bytes are those that quantize/by_token.cuh would make
// of that epilogue's c, given the same fixed factor.
#pragma once

#include "core/encode.cuh"
#include "core/scaled_problem.h"

namespace nvfp4 {

template <class Inner>
class Encoded : public Inner {
 public:
  struct Params {
    typename Inner::Params inner;
    EncodedTokens to;
    const float* factors;
    int n;
  };

  static Params params(const ScaledProblem& p) {
    return {Inner::params(p), p.next_tokens, p.next_factors, p.n};
  }

  __device__ Encoded(const Params& params, float sum_scale, int expert)
      : Inner(params.inner, sum_scale, expert), params_(params) {
    const float given = params.factors[expert];
    factor_ = given > 0 ? fmaxf(given, kLeastTokenFactor) : NAN;
    inverse_ = 1.0f / factor_;
  }

  // Without one, every scale is NaN.
  __device__ bool has_factor() const { return factor_ > 0; }

  // Takes 16 packed outputs of a row, from `column` on. Its scales lie in the row `scale_row`.
  __device__ void store_group(uint4 low, uint4 high, uint32_t row, uint32_t scale_row,
                              uint32_t column) const {
    if (column >= params_.n) return;
    const EncodedGroup group =
        this->bfloat16_ ? encode(Group<__nv_bfloat162>{{low, high}}, factor_, inverse_, kE4m3Min)
                        : encode(Group<__half2>{{low, high}}, factor_, inverse_, kE4m3Min);
    params_.to.codes[(int64_t{row} * params_.n + column) / kGroupK] = group.codes;
    scale(scale_row, column) = group.scale;
    if (column == 0) params_.to.row_factors[row] = factor_;
  }

  // For the rows that pad the last block of scales.
  __device__ void clear_group(uint32_t scale_row, uint32_t column) const {
    if (column < params_.n) scale(scale_row, column) = 0;
  }

 private:
  __device__ uint8_t& scale(uint32_t row, uint32_t column) const {
    const int64_t block =
        int64_t{row / kScaleBlockRows} * (params_.n / kScaleBlockK) + column / kScaleBlockK;
    return params_.to.scales[block * kScaleBlockBytes + scale_word_offset(row) +
                             column / kGroupK % kGroupsPerBlock];
  }

  const Params& params_;
  float factor_, inverse_;
};

template <class Epilogue>
inline constexpr bool kIsEncoded = false;
template <class Inner>
inline constexpr bool kIsEncoded<Encoded<Inner>> = true;

}  // namespace nvfp4
