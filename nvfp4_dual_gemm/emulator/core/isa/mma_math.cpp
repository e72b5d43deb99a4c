#include "isa/mma_math.h"

#include <cmath>

#include "isa/double_bits.h"

namespace emu {
namespace {

struct ScaleTable {
  double value[2][256], unit[2][256];

  ScaleTable() {
    for (int code = 0; code < 256; ++code) {
      value[0][code] = decode_float(kE4m3, code & 0x7F);
      unit[0][code] = value[0][code] > 0 ? larger(power_below(value[0][code]), 0x1p-6) : 0;
      value[1][code] = decode_float(kUe8m0, code);
      unit[1][code] = value[1][code] > 0 ? value[1][code] : 0;
    }
  }
};
const ScaleTable kScaleTable;

}  // namespace

void Codes::set_row(int row, const u8* packed, bool negate) {
  static constexpr int16_t kDoubled[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  for (int group = 0; group < kGroups; ++group) {
    u64 codes;
    std::memcpy(&codes, packed + 8 * group, 8);
    u16 bits = 0;
    for (int k = 0; k < kGroupK; ++k, codes >>= 4) {
      doubled[group * kGroupK + k][row] = kDoubled[(codes & 15) ^ (negate ? 8 : 0)];
      bits |= ((codes & 7) != 0) << k;
    }
    nonzero[group][row] = bits;
  }
}

void Scales::set(int group, int row, u8 code, bool is_ue8m0) {
  value[group][row] = kScaleTable.value[is_ue8m0][code];
  unit[group][row] = kScaleTable.unit[is_ue8m0][code];
}

void multiply_row(const Codes& a, const Scales& a_scales, const Codes& b, const Scales& b_scales,
                  int first, int count, bool accumulate, u32* d) {
  i32 dots[kGroups][kMaxRows], takes_part[kGroups][kMaxRows];
  double scale[kGroups], unit[kGroups];
  for (int g = 0; g < kGroups; ++g) {
    int16_t row[kGroupK];
    for (int k = 0; k < kGroupK; ++k) row[k] = a.doubled[g * kGroupK + k][0];
    const u16 nonzero = a.nonzero[g][0];
    for (int j = 0; j < count; ++j) {
      int16_t dot = 0;
      for (int k = 0; k < kGroupK; ++k) dot += row[k] * b.doubled[g * kGroupK + k][first + j];
      dots[g][j] = dot;
      takes_part[g][j] = (nonzero & b.nonzero[g][first + j]) != 0;
    }
    scale[g] = a_scales.value[g][0] / 4;
    unit[g] = a_scales.unit[g][0];
  }

  float sums[kMaxRows];
  accumulate ? std::memcpy(sums, d, 4 * count) : std::memset(sums, 0, 4 * count);
  for (int j = 0; j < count; ++j) {
    const double old = sums[j];
    double largest = old == 0 ? 0x1p-139 : larger(power_below(old), 0x1p-126);
    for (int g = 0; g < kGroups; ++g) {
      largest = larger(largest, takes_part[g][j] * unit[g] * b_scales.unit[g][first + j]);
    }
    const double step = (largest < 0x1p300 ? largest : 0x1p300) * 0x1p-35;  // Finite, always.
    const double per_step = invert_power(step);
    double steps = std::trunc(old * per_step);
    for (int g = 0; g < kGroups; ++g) {
      steps += std::trunc(dots[g][j] * scale[g] * b_scales.value[g][first + j] * per_step);
    }
    sums[j] = cut_to_float(steps * step);
  }
  std::memcpy(d, sums, 4 * count);
}

}  // namespace emu
