// Turns the library's arguments into what the planners take, or refuses them.
// nvfp4_dual_gemm/_library/cpu.py holds CPU tensors to the same rules, alignment apart.
#pragma once

#include <optional>

#include "core/rules.h"
#include "library/operation.h"
#include "library/quantize.h"

namespace nvfp4::checks {

inline void require_dtype(const char* name, const TensorView& t, std::string_view one,
                          std::string_view other) {
  require(t.dtype == one || t.dtype == other, name, " must have dtype ", one, " or ", other,
          ", but has ", t.dtype);
}

inline int64_t element_count(const TensorView& t) {
  int64_t count = 1;
  for (int i = 0; i < std::min(t.rank, kMaxRank); ++i) count *= t.sizes[i];
  return count;
}

inline Factor checked_factor(const char* name, const std::optional<TensorView>& t, double value,
                             const char* first_name, const TensorView& first) {
  if (!t) return {nullptr, static_cast<float>(value)};
  require_device(name, *t, first_name, first);
  require_dtype(name, *t, "float32");
  if (t->rank > kMaxRank || element_count(*t) != 1) {
    fail(name, " must have one element, but has shape ", tuple_text(t->sizes, t->rank));
  }
  return {static_cast<const float*>(t->data), static_cast<float>(value)};
}

// Like torch._scaled_mm, this goes by size, since producers differ on the shape. But it refuses the
// shapes under which scales in another order would have the right size.
inline void add_flat_scales(Operand& operand, const char* name, const TensorView& t, int rows,
                            int k) {
  const int64_t bytes = blocked_scale_bytes(rows, k);
  require_dtype(name, t, "float8_e4m3fn", "uint8");
  const bool row_major = t.rank == 2 && t.sizes[0] == rows && t.sizes[1] == k / 16 && bytes > 0;
  if (t.rank < 1 || t.rank > 2 || row_major) {
    fail(name, " must be blocked: pass row-major scales through to_blocked(), and flatten() any ",
         "that are blocked already. It has shape ", tuple_text(t.sizes, t.rank));
  }
  require(element_count(t) == bytes, name, " must have ", bytes, " elements for ", rows,
          " rows and K = ", k, ", but has ", element_count(t));
  require_strides(name, t, t.rank == 1 ? Dims{1} : Dims{t.sizes[1], 1}, "a contiguous tensor");
  require_aligned(name, t);
  operand.scales = t.data;
  operand.scales_batch_stride_bytes = std::max<int64_t>(bytes, kAlignmentBytes);
}

inline constexpr const char* kOperandNames[] = {"a", "b1", "b2", "sfa", "sfb1", "sfb2"};

// Fills in all but the output and the factors.
inline Problem checked_operands(const TensorView (&t)[6]) {
  const auto& [a, b1, b2, sfa, sfb1, sfb2] = t;
  for (int i = 0; i < 6; ++i) require_device(kOperandNames[i], t[i], "a", a);
  for (int i = 0; i < 3; ++i) require_dtype(kOperandNames[i], t[i], "float4_e2m1fn_x2", "uint8");

  require_rank("a", a, 2, "(M, K/2)");
  require_rank("b1", b1, 2, "(N, K/2)");
  Problem p = checked_sizes(a, 2 * a.sizes[1], "b1", b1);
  require_shape("b1", b1, {p.n, p.k / 2}, "(N, K/2)");
  require_shape("b2", b2, {p.n, p.k / 2}, "(N, K/2)");

  p.a = checked_codes("a", a);
  p.b1 = checked_codes("b1", b1);
  p.b2 = checked_codes("b2", b2);
  add_flat_scales(p.a, "sfa", sfa, p.m, p.k);
  add_flat_scales(p.b1, "sfb1", sfb1, p.n, p.k);
  add_flat_scales(p.b2, "sfb2", sfb2, p.n, p.k);
  return p;
}

inline void require_output(const TensorView& out, const char* dtype, const Problem& p,
                           const TensorView (&operands)[6]) {
  require_device("out", out, "a", operands[0]);
  require(out.dtype == std::string_view(dtype), "out must have out_dtype, ", dtype, ", but has ",
          out.dtype);
  require_shape("out", out, {p.m, p.n}, "(M, N)");
  require_strides("out", out, {p.n, 1}, "a contiguous tensor");
  require_aligned("out", out);
  for (int i = 0; i < 6; ++i) require_apart("out", out, kOperandNames[i], operands[i]);
}

// The layout is left to the launcher, which copies rows that the kernels cannot read in place.
inline void require_activations(const TensorView& x) {
  require_device("x", x, "x", x);
  require_dtype("x", x, "float16", "bfloat16");
  require_rank("x", x, 2, "(rows, K)");
  checked_size("x", "rows", x.sizes[0]);
  checked_size("x", "K", x.sizes[1], 16);
}

}  // namespace nvfp4::checks
