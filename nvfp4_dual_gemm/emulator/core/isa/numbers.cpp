#include "isa/numbers.h"

#include <algorithm>
#include <cmath>

#include "isa/double_bits.h"

namespace emu {
namespace {

int bias(const Format& format) { return (1 << (format.exponent_bits - 1)) - 1; }
int magnitude_bits(const Format& format) { return format.exponent_bits + format.mantissa_bits; }

u64 largest_finite(const Format& format) {
  const u64 ones = low_bits(magnitude_bits(format));
  if (format.specials == Format::kIeee) return ones - (u64{1} << format.mantissa_bits);
  return ones - (format.specials == Format::kOneNan);
}

}  // namespace

double round_to_integer(double value, Rounding rounding) {
  switch (rounding) {
    case Rounding::kZero:
      return std::trunc(value);
    case Rounding::kDown:
      return std::floor(value);
    case Rounding::kUp:
      return std::ceil(value);
    case Rounding::kNearestAway:
      return std::round(value);
    default:
      return std::nearbyint(value);
  }
}

double decode_float(const Format& format, u64 bits) {
  if (&format == &kF32) return bit_cast<float>(u32(bits));
  if (&format == &kF64) return bit_cast<double>(bits);
  const int width = magnitude_bits(format), places = format.mantissa_bits;
  const u64 magnitude = field(bits, 0, width), mantissa = field(bits, 0, places);
  const double sign = format.is_signed && field(bits, width, 1) ? -1 : 1;
  if (magnitude > largest_finite(format)) {
    return format.specials == Format::kIeee && mantissa == 0 ? sign * INFINITY : NAN;
  }
  const int exponent = magnitude >> places;
  if (exponent == 0 && format.is_signed)
    return sign * i64(mantissa) * power_of_two(1 - bias(format) - places);
  return sign * i64(mantissa + (u64{1} << places)) * power_of_two(exponent - bias(format) - places);
}

u64 encode_float(const Format& format, double value, Rounding rounding, bool saturate) {
  if (&format == &kF64) return bit_cast<u64>(value);
  const int width = magnitude_bits(format), places = format.mantissa_bits;
  if (std::isnan(value)) return low_bits(width);
  if (&format == &kF32 && rounding == Rounding::kNearestEven) return bit_cast<u32>(float(value));

  const bool negative = std::signbit(value);
  const u64 sign = u64{negative && format.is_signed} << width, largest = largest_finite(format);
  u64 magnitude = largest + 1;
  if (std::isfinite(value)) {
    const int least = format.is_signed - bias(format);
    const int exponent = std::max(int(field(bit_cast<u64>(value), 52, 11)) - 1023, least);
    const double steps =
        std::fabs(round_to_integer(value * power_of_two(places - exponent), rounding));
    // A carry out of the mantissa lands in the exponent, as it should.
    magnitude = (u64(exponent - least) << places) + u64(steps);
    if (!format.is_signed && magnitude) --magnitude;
    saturate |=
        rounding == Rounding::kZero || rounding == (negative ? Rounding::kUp : Rounding::kDown);
  }
  return sign | std::min(magnitude, largest + !(saturate || format.specials == Format::kFinite));
}

double flush_subnormal(const Format& format, double value) {
  const double least_normal = bit_cast<double>(u64(1024 - bias(format)) << 52);
  return std::fabs(value) < least_normal ? std::copysign(0.0, value) : value;
}

std::optional<Type> parse_type(std::string_view qualifier) {
  static constexpr struct {
    std::string_view name;
    Type type;
  } kTypes[] = {
      {"pred", {1}},
      {"b8", {8}},
      {"b16", {16}},
      {"b32", {32}},
      {"b64", {64}},
      {"b128", {128}},
      {"u8", {8}},
      {"u16", {16}},
      {"u32", {32}},
      {"u64", {64}},
      {"s8", {8, true}},
      {"s16", {16, true}},
      {"s32", {32, true}},
      {"s64", {64, true}},
      {"f64", {64, false, &kF64}},
      {"f32", {32, false, &kF32}},
      {"tf32", {32, false, &kTf32}},
      {"f16", {16, false, &kF16}},
      {"bf16", {16, false, &kBf16}},
      {"e5m2", {8, false, &kE5m2}},
      {"e4m3", {8, false, &kE4m3}},
      {"e3m2", {8, false, &kE3m2}},
      {"e2m3", {8, false, &kE2m3}},
      {"e2m1", {4, false, &kE2m1}},
      {"ue8m0", {8, false, &kUe8m0}},
  };
  const bool is_pair = qualifier.size() > 2 && qualifier.substr(qualifier.size() - 2) == "x2";
  if (is_pair) qualifier.remove_suffix(2);
  for (auto [name, type] : kTypes) {
    type.elements += is_pair;
    if (name == qualifier) return type;
  }
  return std::nullopt;
}

}  // namespace emu
