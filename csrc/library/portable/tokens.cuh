// The portable kernel's feed of 16-bit activations.
#pragma once

#include "library/activations.cuh"
#include "portable/feed.cuh"

namespace nvfp4::portable {

// A lane multiplies 64 neighbouring bytes of its row. Fetching just those, 16 at a time, would ask
// for every sector twice. So four lanes fetch a quarter together, and read the stage crosswise.
template <class Decode>
struct Tokens<Unpacked<Decode>> {
  struct Stage {
    uint4 quarters[4][33];  // The last keeps the banks apart.
  };
  const char* values;

  __device__ void aim(const Problem& p, int batch, int row) {
    values = row_of(p.a, batch, row) + lane() % 4 * 16;
  }

  __device__ void load(Stage& to, Step step, bool real) const {
    const bool whole = __all_sync(~0u, step.real);
    for (int i = 0; i < 4; ++i) {
      ptx::cp_async(to.quarters[i][lane()], values + step.k * uint64_t{2} + 64 * i,
                    real && (whole || i < 2));
    }
  }

  __device__ static void read(const Stage& from, uint4 (&x)[4]) {
    for (int i = 0; i < 4; ++i) {
      x[i] = Unpacked<Decode>::arrange(from.quarters[lane() % 4][lane() / 4 * 4 + i]);
    }
  }
};

}  // namespace nvfp4::portable
