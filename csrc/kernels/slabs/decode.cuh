// Decodes a slab of weights to 16 bits, exactly, for another library's product.
//
// A warp takes 256 of K of the four rows whose scales share a 16-byte line, and a CTA eight
// neighbouring lines.
#pragma once

#include "core/divisor.cuh"
#include "core/scaled_problem.h"
#include "core/tokens_16bit.cuh"
#include "host/calls.h"
#include "host/plan.h"
#include "ptx/cluster.cuh"

namespace nvfp4::slabs {

struct DecodeParams {
  Operand sides[2];
  uint32_t first_row, rows, k;  // The first is a multiple of 128.
  Divisor ctas_along_k, ctas_of_a_side;
  uint4* out;  // Dense (sides, rows, k).
};

inline constexpr int kDecodeWarps = 8, kDecodeK = 256, kLineRows = 4, kBlockLines = 32;

template <class Decode>
__global__ void __launch_bounds__(32 * kDecodeWarps)
    decode_kernel(const __grid_constant__ DecodeParams p) {
  const uint32_t side = p.ctas_of_a_side.quotient(blockIdx.x);
  const uint32_t cta = blockIdx.x - side * p.ctas_of_a_side.value,
                 down = p.ctas_along_k.quotient(cta);
  const uint32_t k = (cta - down * p.ctas_along_k.value) * kDecodeK + threadIdx.x % 32 * 8;
  const uint32_t line = down * kDecodeWarps + threadIdx.x / 32;
  const uint32_t top = line / kBlockLines * kScaleBlockRows + line % kBlockLines;
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  if (k >= p.k) return;

  const Operand& b = p.sides[side];
  const uint64_t block =
      uint64_t{(p.first_row + top) / kScaleBlockRows} * (p.k / kScaleBlockK) + k / kScaleBlockK;
  const uint4 scales = static_cast<const uint4*>(b.scales)[block * kBlockLines + top % kBlockLines];
  uint32_t codes[kLineRows];
#pragma unroll
  for (int i = 0; i < kLineRows; ++i) {
    const uint32_t row = p.first_row + min(top + i * kBlockLines, p.rows - 1);
    codes[i] = static_cast<const uint32_t*>(b.data)[row * (b.row_stride_bytes / 4) + k / 8];
  }
#pragma unroll
  for (int i = 0; i < kLineRows; ++i) {
    const uint32_t row = top + i * kBlockLines, scale = (&scales.x)[i] >> k % kScaleBlockK / 16 * 8;
    const uint4 values = in_order(Decode::word(codes[i], Decode::scales(scale), false));
    if (row < p.rows) p.out[(uint64_t{side} * p.rows + row) * (p.k / 8) + k / 8] = values;
  }
}

template <class Decode>
Plan plan_decode(const ScaledProblem& p, const Slab& slab) {
  const uint32_t first_row = slab.first_column, rows = slab.columns, k = p.k;
  const int along_k = ceil_div(k, kDecodeK);
  const int ctas = along_k * ceil_div(rows, kScaleBlockRows) * (kBlockLines / kDecodeWarps);
  const DecodeParams params{{p.b1, p.b2},
                            first_row,
                            rows,
                            k,
                            Divisor(along_k),
                            Divisor(ctas),
                            static_cast<uint4*>(slab.out)};
  return make_plan(decode_kernel<Decode>, params, slab.sides * ctas, 1, 32 * kDecodeWarps, 0);
}

}  // namespace nvfp4::slabs
