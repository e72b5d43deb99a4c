// Floating-point arithmetic. It is done in double and rounded once more, which gives the correctly
// rounded result. Approximate instructions give that too: their error is not modelled.
#include <cfenv>
#include <cmath>

#include "isa/decoder.h"

namespace emu {
namespace {

using RealRule = double (*)(double, double, double);

double minimum(double a, double b) { return a == b ? (std::signbit(a) ? a : b) : std::fmin(a, b); }
double maximum(double a, double b) { return -minimum(-a, -b); }

RealRule extremum(Decoder& d) {
  using R = double;
  if (d.count > 3) {
    if (d.is("min")) return [](R a, R b, R c) { return minimum(minimum(a, b), c); };
    return [](R a, R b, R c) { return maximum(maximum(a, b), c); };
  }
  if (d.take("NaN")) {
    if (d.is("min"))
      return [](R a, R b, R) { return std::isunordered(a, b) ? NAN : minimum(a, b); };
    return [](R a, R b, R) { return std::isunordered(a, b) ? NAN : maximum(a, b); };
  }
  if (d.is("min")) return [](R a, R b, R) { return minimum(a, b); };
  return [](R a, R b, R) { return maximum(a, b); };
}

// Rounds to odd, which keeps a tiny addend's say in a tie when the result is rounded again.
double fma_to_odd(double a, double b, double c) {
  const double product = a * b, sum = product + c;  // 16-bit operands have an exact product.
  const double from_c = sum - product, error = (product - (sum - from_c)) + (c - from_c);
  const bool stays = !std::isfinite(sum) || error == 0 || bit_cast<u64>(sum) % 2;
  return stays ? sum : std::nextafter(sum, std::copysign(INFINITY, error));
}

RealRule basic_rule(Decoder& d, const Type& type) {
  using R = double;
  if (d.is("add")) return [](R a, R b, R) { return a + b; };
  if (d.is("sub")) return [](R a, R b, R) { return a - b; };
  if (d.is("mul")) return [](R a, R b, R) { return a * b; };
  if (d.is("fma") || d.is("mad")) {
    // Rounding twice could be off by one here.
    if (type.format == &kF32) return [](R a, R b, R c) -> R { return std::fmaf(a, b, c); };
    if (type.bits == 16) return fma_to_odd;
    return [](R a, R b, R c) { return std::fma(a, b, c); };
  }
  if (d.is("neg")) return [](R a, R, R) { return -a; };
  if (d.is("abs")) return [](R a, R, R) { return std::fabs(a); };
  if (d.is("copysign")) return [](R a, R b, R) { return std::copysign(b, a); };
  if (d.is("min") || d.is("max")) return extremum(d);
  return nullptr;
}

// Each of these takes one operation of the special-function unit.
RealRule special_rule(Decoder& d) {
  using R = double;
  const bool approximate = d.choose({"approx", "full"}) == 0;
  if (d.is("div") && approximate) {
    return [](R a, R b, R) { return a * flush_subnormal(kF32, 1 / b); };
  }
  if (d.is("div")) return [](R a, R b, R) { return a / b; };
  if (d.is("rcp")) return [](R a, R, R) { return 1 / a; };
  if (d.is("sqrt")) return [](R a, R, R) { return std::sqrt(a); };
  if (d.is("rsqrt")) return [](R a, R, R) { return 1 / std::sqrt(a); };
  if (d.is("ex2")) return [](R a, R, R) { return std::exp2(a); };
  if (d.is("lg2")) return [](R a, R, R) { return std::log2(a); };
  if (d.is("sin")) return [](R a, R, R) { return std::sin(a); };
  if (d.is("cos")) return [](R a, R, R) { return std::cos(a); };
  if (d.is("tanh")) return [](R a, R, R) { return std::tanh(a); };
  return nullptr;
}

double apply_rounded(RealRule rule, Rounding rounding, const double (&in)[3]) {
  static constexpr int kModes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  if (rounding == Rounding::kNearestEven) return rule(in[0], in[1], in[2]);
  std::fesetround(kModes[int(rounding)]);
  const double result = rule(in[0], in[1], in[2]);
  std::fesetround(FE_TONEAREST);
  return result;
}

void count_special(Thread& t, int operations) {
  Cta& cta = t.cta();
  cta.counts.sfu_ops += operations;
  if (cta.is_in_tail(t)) cta.counts.tail_sfu_ops += operations;
}

Handler classify(Decoder& d, Type type) {
  const int test =
      d.choose({"finite", "infinite", "number", "notanumber", "normal", "subnormal"}, 0);
  return each_thread([=, op = d.operands](Thread& t) {
    const double x = decode_float(*type.format, t.get(op[1]));
    const bool subnormal = x != 0 && flush_subnormal(*type.format, x) == 0;
    const bool answers[] = {std::isfinite(x),
                            std::isinf(x),
                            !std::isnan(x),
                            std::isnan(x),
                            std::isfinite(x) && !subnormal,
                            subnormal};
    t.set(op[0], answers[test]);
  });
}

}  // namespace

Handler decode_floating(Decoder& d, Type type) {
  if (d.is("testp")) return classify(d, type);
  const RealRule basic = basic_rule(d, type), rule = basic ? basic : special_rule(d);
  if (!rule) return {};
  const Type narrow = d.optional_type().value_or(type);  // All but the last operand, if mixed.
  const Rounding rounding = d.rounding().value_or(Rounding::kNearestEven);
  const bool flushes = d.take("ftz"), saturates = d.take("sat"), rectifies = d.take("relu");
  return each_thread([=, op = d.operands, count = d.count](Thread& t) {
    u64 word = 0;
    for (int element = 0; element < type.elements; ++element) {
      double in[3] = {};
      for (size_t i = 1; i < count; ++i) {
        const Type& from = i + 1 < count ? narrow : type;
        in[i - 1] = decode_float(*from.format, from.element(t.get(op[i]), element));
        if (flushes) in[i - 1] = flush_subnormal(*from.format, in[i - 1]);
      }
      double result = apply_rounded(rule, rounding, in);
      if (saturates) result = result > 0 ? std::min(result, 1.0) : 0;
      if (rectifies && result <= 0) result = 0;
      if (flushes) result = flush_subnormal(*type.format, result);
      word |= encode_float(*type.format, result, rounding) << element * type.bits;
    }
    t.set(op[0], word);
    if (!basic) count_special(t, type.elements);
  });
}

}  // namespace emu
