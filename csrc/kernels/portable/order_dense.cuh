// Numbers the tiles of a dense product. This is the model for the other orders.
#pragma once

#include "core/divisor.cuh"
#include "kernels/portable/cut.cuh"

namespace nvfp4::portable {

struct DenseTiles : Cut {
  static constexpr bool kOneRound = false;  // Whether no team has a second tile.
  static constexpr bool kHasGaps = false;   // Whether a tile may have no units.
  u32 tiles, m, height;
  Divisor down, right;

  static int64_t runs(const Problem& p, int64_t height) { return ((p.m - 1) / height + 1) * p.l; }

  DenseTiles(const Problem& p, int height, Sizes sizes)
      : Cut(runs(p, height), sizes),
        tiles(runs(p, height) * across),
        m(p.m),
        height(height),
        down(ceil_div(p.m, height)),
        right(across) {}

  // A warp calls this before all else, and asks the rest of what it returns.
  __device__ const DenseTiles& open() const { return *this; }

  // The row of a for a row of c.
  __device__ u32 source(u32 row) const { return row; }

  __device__ Place locate(u32 index) const {
    const u32 x = down.quotient(index), batch = right.quotient(x);
    const u32 row = (index - x * down.value) * height;
    return place(batch, 0, row, m - row, x - batch * across);
  }
};

// One run, and at most one tile for each team: the usual case with few tokens. It takes fewer
// registers, and fewer instructions before the first load.
struct OneRoundTiles : DenseTiles {
  static constexpr bool kOneRound = true;
  using DenseTiles::DenseTiles;

  __device__ const OneRoundTiles& open() const { return *this; }
  __device__ Place locate(u32 index) const { return place(0, 0, 0, m, index); }
};

}  // namespace nvfp4::portable
