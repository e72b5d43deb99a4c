// Division of numbers below 2^31 as a multiplication and a shift (Granlund and Montgomery, 1994).
#pragma once

#include <cstdint>

namespace nvfp4 {

struct Divisor {
  uint32_t value, multiplier, shift = 31;

  explicit Divisor(uint32_t divisor) : value(divisor) {
    while (uint64_t{1} << (shift - 31) < divisor) ++shift;
    multiplier = ((uint64_t{1} << shift) + divisor - 1) / divisor;
  }

  __device__ uint32_t quotient(uint32_t x) const { return uint64_t{x} * multiplier >> shift; }
};

}  // namespace nvfp4
