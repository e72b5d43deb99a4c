// The library's orders of the portable kernel's pieces. See `Dense` in portable/tile.cuh.
#pragma once

#include "library/experts/choices.cuh"
#include "library/experts/runs.h"
#include "library/operation.h"
#include "portable/tile.cuh"
#include "ptx/cluster.cuh"

namespace nvfp4::portable {

// A warp calls open() before all else. What that returns has the number of pieces, each piece by
// its index, and the row of a for a row of c. These two read memory, so they wait for the kernel
// before.

// Each run of an expert's rows is a strip. Their number is known only here, and so is the cut.
struct Routed {
  static constexpr bool kHasGaps = false, kOneRound = false;
  Routing routing;
  Sizes sizes;

  static int64_t strips(const Problem& p, int height) {
    return experts::likely_runs(p.m, p.l, height);
  }

  Routed(const Operation& p, int /*height*/, Sizes sizes) : routing(p.routing), sizes(sizes) {
    const int64_t most = int64_t{routing.most_runs} * sizes.units;
    require(most < 1 << 30, "a layer must have under 2^30 tiles, but may have ", most);
  }

  struct Opened {
    const Routing& routing;
    Cut cut;
    u32 pieces;

    __device__ u32 source(u32 row) const { return routing.sources ? routing.sources[row] : row; }
    __device__ Piece at(u32 index) const {
      const Run run = routing.runs[index / cut.across];
      return cut.piece(0, run.expert, run.first, run.rows, index % cut.across);
    }
  };

  __device__ Opened open() const {
    ptx::griddepcontrol_wait();
    const u32 runs = *routing.run_count;
    const Cut cut(max(runs, 1), sizes);
    return {routing, cut, runs * cut.across};
  }
};

// Each pair of a token and an expert is a strip of one row, which needs no sorting.
struct Unsorted {
  static constexpr bool kHasGaps = true, kOneRound = false;
  experts::Choices choices;
  Cut cut;
  Divisor across, pairs_per_source;
  u32 pieces;

  static int64_t strips(const Problem& p, int /*height*/) { return p.m; }

  Unsorted(const Problem& p, int /*height*/, Sizes sizes, experts::Choices choices,
           int pairs_per_source)
      : choices(choices),
        cut(int64_t{p.m}, sizes),
        across(cut.across),
        pairs_per_source(pairs_per_source),
        pieces(p.m * cut.across) {}

  __device__ const Unsorted& open() const {
    ptx::griddepcontrol_wait();
    return *this;
  }

  __device__ u32 source(u32 row) const { return pairs_per_source.quotient(row); }

  // For an expert that is not here, nothing is read or written.
  __device__ Piece at(u32 index) const {
    const u32 pair = across.quotient(index);
    const int expert = choices.expert(pair);
    Piece piece = cut.piece(0, max(expert, 0), pair, 1, index - pair * cut.across);
    if (expert < 0) piece.units = 0;
    return piece;
  }
};

}  // namespace nvfp4::portable
