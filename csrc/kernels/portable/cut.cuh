// How the portable kernel cuts c into tiles.
//
// A run is a tile's height of tokens, across all columns. A tile is some units of one run.
#pragma once

#include "kernels/portable/octet.cuh"

namespace nvfp4::portable {

// Where a tile lies. Its weights are those of batch + expert, of which one is zero. `rows` may
// exceed the tile's height.
struct Place {
  u32 batch, expert, first_row, rows, first_unit, units;
};

struct Sizes {
  u32 units;  // Of a whole run.
  u32 room;   // The most units whose sums a team can hold.
  u32 teams;  // Of the whole grid.
};

// Takes as few rounds of all the teams as can be, and then narrows the tiles until those are full.
struct Cut {
  u32 across, units, wider;  // A run has `across` tiles. The first `wider` have one unit more.

  template <class Int>
  __host__ __device__ Cut(Int runs, Sizes all) {
    const Int rounds = (runs * ceil_div(all.units, all.room) - 1) / all.teams + 1;
    across = min(rounds * all.teams / runs, Int{all.units});
    units = all.units / across, wider = all.units % across;
  }

  // Of the xth tile of a run.
  __device__ Place place(u32 batch, u32 expert, u32 row, u32 rows, u32 x) const {
    return {batch, expert, row, rows, x * units + min(x, wider), units + (x < wider)};
  }
};

}  // namespace nvfp4::portable
