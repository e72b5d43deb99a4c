// Powers of two and truncation, done on the bits of a double so that loops over them vectorise.
#pragma once

#include <cmath>

#include "isa/numbers.h"

namespace emu {

inline double larger(double a, double b) { return a > b ? a : b; }
inline double power_of_two(int exponent) { return bit_cast<double>(u64(1023 + exponent) << 52); }
inline double power_below(double x) {
  return bit_cast<double>(bit_cast<u64>(x) & u64{0x7FF} << 52);
}
inline double invert_power(double x) {
  return bit_cast<double>((u64{2046} << 52) - bit_cast<u64>(x));
}

inline float cut_to_float(double x) {
  const double normal = bit_cast<double>(bit_cast<u64>(x) & ~low_bits(52 - 23));
  const double subnormal = std::trunc(x * 0x1p149) * 0x1p-149;
  return float(std::fabs(x) < 0x1p-126 ? subnormal : normal) + 0.0f;  // No negative zero.
}

}  // namespace emu
