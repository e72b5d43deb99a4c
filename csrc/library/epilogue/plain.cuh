// No gate: each sum is an output. A kernel's two accumulators are then neighbouring columns of c.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "library/epilogue/scaled.cuh"

namespace nvfp4 {

// Output_ is uint16_t, or float for outputs that are still to be added up.
template <bool kRowFactors, class Output_ = uint16_t>
class Plain : public Scaled<kRowFactors> {
 public:
  static constexpr bool kGated = false;
  using Output = Output_;

  struct Params {
    Factor alpha;
    const float* row_factors;
    const uint16_t* bias;
    OutputType output_type;
  };

  static Params params(const Operation& p) {
    return {p.alpha1, p.row_factors, static_cast<const uint16_t*>(p.bias), p.output_type};
  }

  __device__ Plain(const Params& params, float sum_scale, int expert)
      : Scaled<kRowFactors>(sum_scale, params.row_factors, params.output_type),
        alpha_(params.alpha.read(expert)),
        bias_(params.bias) {}

  // What is particular to a column of c, which must exist.
  __device__ float column(int index) const {
    if (!bias_) return -0.0f;  // Adding this changes nothing, not even the sign of a zero.
    const uint16_t bits = bias_[index];
    return this->bfloat16_ ? __bfloat162float(__ushort_as_bfloat16(bits))
                           : __half2float(__ushort_as_half(bits));
  }

  __device__ float finish(float sum, float row, float column) const {
    return this->scaled(sum, row, alpha_) + column;
  }

 private:
  float alpha_;
  const uint16_t* bias_;
};

template <class Epilogue, int kCount>
__device__ void store(const Epilogue&, float* to, const float (&v)[kCount]) {
  if constexpr (kCount == 1) *to = v[0];
  if constexpr (kCount == 2) *reinterpret_cast<float2*>(to) = {v[0], v[1]};
  if constexpr (kCount == 4) *reinterpret_cast<float4*>(to) = {v[0], v[1], v[2], v[3]};
}

}  // namespace nvfp4
