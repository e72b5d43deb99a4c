// The portable kernel's outputs where there is no gate.
#pragma once

#include "library/epilogue/plain.cuh"

namespace nvfp4 {

// See the gated form in portable/kernel.cuh. A unit's second octet lies two columns after its
// first.
template <class E, std::enable_if_t<!E::kGated, int> = 0>
__device__ void finish(const E& e, float4 sum, typename E::Output* c, int64_t row, int column,
                       int next) {
  const auto upper = e.row(row), lower = e.row(row + !!next);
  const auto store_column = [&](int offset, float above, float below) {
    const float bias = e.column(column + offset);
    store(e, c + offset, {e.finish(above, upper, bias)});
    if (next) store(e, c + next + offset, {e.finish(below, lower, bias)});
  };
  store_column(0, sum.x, sum.y);
  store_column(2, sum.z, sum.w);
}

}  // namespace nvfp4
