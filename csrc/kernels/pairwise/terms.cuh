// Where a term's operands lie. The terms of a product go by unit, then pair, then stage.
#pragma once

#include "kernels/pairwise/tile.cuh"

namespace nvfp4::pairwise {

struct Place {
  u32 unit, pair, k;
};

template <class P>
__device__ Place locate(const typename P::Params& params, u32 term) {
  const u32 product = params.stages.quotient(term), unit = params.pairs.quotient(product);
  return {unit, product - unit * params.pairs.value,
          (term - product * params.stages.value) * kStageK};
}

// As if the pair had chosen expert 0, so this reads no tensor.
template <class P>
__device__ Sources sources_at(const typename P::Params& params, Place at) {
  const Problem& p = params.p;
  Sources from;
  for (int side : {0, 1}) {
    const Operand& b = side ? p.b2 : p.b1;
    const u32 row = P::Unit::weight_row(at.unit, side, 0);
    from.codes[side] = portable::row_of(b, 0, row) + at.k / 2;
    from.scales[side] = portable::scales_of(b, 0, at.k) + 8ull * (row / 128 * p.k + row % 32 * 2);
  }
  const u32 source = P::kDown ? at.pair : params.top.quotient(at.pair);
  from.token = portable::row_of(p.a, 0, source) + 2 * at.k;
  from.rows_left = p.n - P::Unit::weight_row(at.unit, 0, 0), from.k_left = p.k - at.k;
  return from;
}

__device__ inline void move_to_expert(Sources& from, const Problem& p, u32 expert) {
  for (int side : {0, 1}) {
    const Operand& b = side ? p.b2 : p.b1;
    from.codes[side] += expert * b.batch_stride_bytes;
    from.scales[side] += expert * b.scales_batch_stride_bytes;
  }
}

}  // namespace nvfp4::pairwise
