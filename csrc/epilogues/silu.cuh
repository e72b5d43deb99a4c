// The contest's epilogue, and the model for all others.
//
// An epilogue turns fp32 sums into outputs, and rounds and stores them.
#pragma once

#include "core/features.h"
#include "core/problem.h"
#include "ptx/math.cuh"

namespace nvfp4 {

inline constexpr float kLog2e = 1.4426950408889634f;

// Multiplies x by factor / (1 + 2^tx), and y likewise, to a few ulp. A sigmoid through tanh.approx
// would be cheaper, but its error is absolute and swamps the negative tail.
__device__ inline void times_sigmoids(float& x, float& y, float tx, float ty, float factor) {
#if NVFP4_HAS_TCGEN05
  // Special functions are the limit here, so one reciprocal serves both. Exponentials of -|t| keep
  // each denominator in [1, 2], so their product cannot overflow, and saturation turns a NaN into 0
  // so that it cannot reach the other.
  const float ex = __saturatef(ptx::ex2_approx(-fabsf(tx)));
  const float ey = __saturatef(ptx::ex2_approx(-fabsf(ty)));
  const float common = factor * ptx::rcp_approx((1.0f + ex) * (1.0f + ey));
  x = (tx > 0.0f ? x * ex : x) * fmaf(common, ey, common);
  y = (ty > 0.0f ? y * ey : y) * fmaf(common, ex, common);
#else
  x *= ptx::rcp_approx(fmaf(ptx::ex2_approx(tx), 1 / factor, 1 / factor));
  y *= ptx::rcp_approx(fmaf(ptx::ex2_approx(ty), 1 / factor, 1 / factor));
#endif
}

// How an epilogue with 16-bit outputs stores them.
template <class Epilogue, int kCount>
__device__ void store_16_bit(const Epilogue& epilogue, uint16_t* to, const float (&v)[kCount]) {
  const uint32_t low = epilogue.pack(v[0], v[kCount > 1]);
  if constexpr (kCount == 1) *to = low;
  if constexpr (kCount == 2) *reinterpret_cast<uint32_t*>(to) = low;
  if constexpr (kCount == 4) *reinterpret_cast<uint2*>(to) = {low, epilogue.pack(v[2], v[3])};
}

class Silu {
 public:
  using Problem = nvfp4::Problem;
  using Output = uint16_t;
  static constexpr bool kGated = true;  // An output comes from two sums, by early() and combine().

  struct Params {};
  static Params params(const Problem&) { return {}; }

  // `sum_scale` undoes a power of two that the kernel's sums carry. Other epilogues read device
  // memory here and in row(), so both must follow griddepcontrol.wait.
  __device__ Silu(Params, float sum_scale, int /*expert*/) : sum_scale_(sum_scale) {}

  // What is particular to a row of c, which must exist.
  struct Row {};
  __device__ Row row(int64_t) const { return {}; }

  // All that can be done to two gate sums before their up sums exist.
  __device__ void early(float& x, float& y, Row, Row) const {
    const float to_exponent = sum_scale_ * -kLog2e;
    times_sigmoids(x, y, x * to_exponent, y * to_exponent, sum_scale_ * sum_scale_);
  }

  __device__ float combine(float early, float up, Row) const { return early * up; }

  // Rounds two outputs to nearest.
  __device__ uint32_t pack(float low, float high) const { return ptx::cvt_f16x2(low, high); }

  // Rounds and stores 1, 2 or 4 neighbouring outputs, at a multiple of their size.
  template <int kCount>
  __device__ void store(Output* to, const float (&values)[kCount]) const {
    store_16_bit(*this, to, values);
  }

 private:
  float sum_scale_;
};

}  // namespace nvfp4
