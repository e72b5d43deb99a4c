// Turns the contest's tensors into a Problem, or refuses them.
#pragma once

#include "bindings/contest/rules.h"
#include "core/problem.h"

namespace nvfp4 {
namespace checks {

inline void add_scales(Operand& operand, const char* name, const TensorView& t, int64_t rows, int k,
                       int l) {
  const int64_t row_blocks = (rows + 127) / 128, k_blocks = k / 64, block_bytes = 512;
  require_dtype(name, t, "float8_e4m3fn");
  require_shape(name, t, {32, 4, row_blocks, 4, k_blocks, l},
                "(32, 4, ceil(rows/128), 4, K/64, L)");
  require_strides(name, t, {16, 4, k_blocks * block_bytes, 1, block_bytes},
                  "(L, rows/128, K/64, 32, 4, 4), which clone() keeps and contiguous() does not");
  require_aligned(name, t);
  operand.scales = t.data;
  operand.scales_batch_stride_bytes =
      checked_stride(name, t, 5, "batch", row_blocks * k_blocks * block_bytes);
}

}  // namespace checks

// Takes a, b1, b2, their blocked scales, and c.
inline Problem contest_problem(const TensorView (&t)[7]) {
  using namespace checks;
  static constexpr const char* kNames[] = {
      "a", "b1", "b2", "sfa_blocked", "sfb1_blocked", "sfb2_blocked", "c"};
  const auto& [a, b1, b2, sfa, sfb1, sfb2, c] = t;
  for (int i = 0; i < 7; ++i) require_device(kNames[i], t[i], a);
  for (int i = 0; i < 3; ++i) require_dtype(kNames[i], t[i], "float4_e2m1fn_x2");

  require_rank("a", a, 3, "(M, K/2, L)");
  require_rank("b1", b1, 3, "(N, K/2, L)");
  Problem p{checked_size("a", "M", a.sizes[0]), checked_size("b1", "N", b1.sizes[0], 8),
            checked_size("a", "K", 2 * a.sizes[1], 64), checked_size("a", "L", a.sizes[2])};
  require_shape("b1", b1, {p.n, p.k / 2, p.l}, "(N, K/2, L)");
  require_shape("b2", b2, {p.n, p.k / 2, p.l}, "(N, K/2, L)");

  p.a = checked_codes("a", a);
  p.b1 = checked_codes("b1", b1);
  p.b2 = checked_codes("b2", b2);
  add_scales(p.a, kNames[3], sfa, p.m, p.k, p.l);
  add_scales(p.b1, kNames[4], sfb1, p.n, p.k, p.l);
  add_scales(p.b2, kNames[5], sfb2, p.n, p.k, p.l);

  require_dtype("c", c, "float16");
  require_shape("c", c, {p.m, p.n, p.l}, "(M, N, L)");
  require_strides("c", c, {p.n, 1, int64_t{p.m} * p.n}, "(L, M, N)");
  require_aligned("c", c);
  for (int i = 0; i < 6; ++i) require_apart(c, kNames[i], t[i]);
  p.c = c.data;
  return p;
}

}  // namespace nvfp4
