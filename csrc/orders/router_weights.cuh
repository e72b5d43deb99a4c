// The router's weight for each pair of a token and one of its experts.
#pragma once

#include <cuda_fp16.h>

#include "core/scaled_problem.h"

namespace nvfp4 {

struct RouterWeights {
  const void* weights;
  FloatType type;

  // Has no branch, so that several can be in flight. Halves of an fp32 are read apart.
  __device__ float of(int pair) const {
    const bool wide = type == FloatType::kFloat32;
    const auto* halves = static_cast<const uint16_t*>(weights) + (pair << wide);
    const uint32_t low = halves[0], high = halves[wide];
    const float fp16 = __half2float(__ushort_as_half(low));
    return type == FloatType::kFloat16 ? fp16 : __uint_as_float(high << 16 | low * wide);
  }
};

}  // namespace nvfp4
