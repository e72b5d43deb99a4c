#include "isa/warp_mma_math.h"

#include <algorithm>
#include <cmath>

#include "isa/double_bits.h"

namespace emu {
namespace {

struct Adder {
  int products;       // In one run.
  double step;        // What each term is cut to, as a share of the largest unit.
  double least_unit;  // That of a zero.
};
constexpr Adder kAmpere{8, 0x1p-24, 0x1p-132}, kHopper{16, 0x1p-25, 0x1p-133};

// Two to the power of the exponent field, or zero for a zero.
double unit_of(double value, double least_normal) {
  return value == 0 ? 0 : larger(power_below(value), least_normal);
}

}  // namespace

void WarpMma::multiply(const Format& format, int k, int arch) {
  const Adder adder = arch < 90 ? kAmpere : kHopper;
  const double least_normal = &format == &kF16 ? 0x1p-14 : 0x1p-126;
  double columns[kMostK][kN], column_units[kMostK][kN];
  for (int at = 0; at < k; ++at) {
    for (int j = 0; j < kN; ++j) {
      columns[at][j] = decode_float(format, b[at][j]);
      column_units[at][j] = unit_of(columns[at][j], least_normal);
    }
  }
  for (int i = 0; i < kM; ++i) {
    for (int first = 0; first < k; first += adder.products) {
      const int end = std::min(k, first + adder.products);
      double row[kMostK], largest[kN], step[kN], per_step[kN], steps[kN];
      for (int j = 0; j < kN; ++j)
        largest[j] = larger(unit_of(d[i][j], 0x1p-126), adder.least_unit);
      for (int at = first; at < end; ++at) {
        const double unit = unit_of(row[at] = decode_float(format, a[i][at]), least_normal);
        for (int j = 0; j < kN; ++j) largest[j] = larger(unit * column_units[at][j], largest[j]);
      }
      for (int j = 0; j < kN; ++j) {
        step[j] = (largest[j] < 0x1p300 ? largest[j] : 0x1p300) * adder.step;  // Finite, always.
        per_step[j] = invert_power(step[j]);
        steps[j] = std::trunc(d[i][j] * per_step[j]);
      }
      for (int at = first; at < end; ++at) {
        for (int j = 0; j < kN; ++j) steps[j] += std::trunc(row[at] * columns[at][j] * per_step[j]);
      }
      for (int j = 0; j < kN; ++j) {
        const double sum = steps[j] * step[j];
        d[i][j] = std::isnan(sum) ? bit_cast<float>(0x7FFFFFFF) : cut_to_float(sum);
      }
    }
  }
}

}  // namespace emu
