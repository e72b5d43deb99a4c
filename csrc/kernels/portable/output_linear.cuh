// Outputs with no gate. Compare GatedOutput.
#pragma once

#include <cstdint>

namespace nvfp4::portable {

struct LinearOutput {
  // A unit's second octet lies two columns after its first.
  template <class E>
  __device__ static void finish(const E& e, float4 sum, typename E::Output* c, int64_t row,
                                int column, int next) {
    const auto upper = e.row(row), lower = e.row(row + !!next);
    const typename E::Column columns[] = {e.column(column), e.column(column + 2)};
    const auto store = [&](int side, float above, float below) {
      e.store(c + 2 * side, {e.finish(above, upper, columns[side])});
      if (next) e.store(c + next + 2 * side, {e.finish(below, lower, columns[side])});
    };
    store(0, sum.x, sum.y);
    store(1, sum.z, sum.w);
  }
};

}  // namespace nvfp4::portable
