// The portable kernel's pieces in an expert layer: each run of rows, across all columns.
#pragma once

#include "library/experts/runs.h"
#include "library/operation.h"
#include "portable/tile.cuh"

namespace nvfp4::portable {

struct Routed {
  Routing routing;

  explicit Routed(const Operation& p) : routing(p.routing) {}
  static int down(const Problem&, int /*height*/) { return 1; }
  static int groups(const Problem& p, int height) { return experts::likely_runs(p.m, p.l, height); }

  __device__ int pieces(const Split& split) const {
    return *routing.run_count * split.across.value;
  }

  __device__ Piece rows(int group, int /*first_row*/, int /*m*/) const {
    const Run run = routing.runs[group];
    return {0, run.expert, run.first, run.rows};
  }

  __device__ int source(int row) const { return routing.sources ? routing.sources[row] : row; }
};

}  // namespace nvfp4::portable
