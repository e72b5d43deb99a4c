// The order of swapped tiles: each run of tokens, across all columns.
#pragma once

#include "core/divisor.cuh"
#include "core/pipeline.cuh"
#include "orders/run_scales.h"
#include "ptx/cluster.cuh"

namespace nvfp4::sm100 {

struct RunPlace {
  uint32_t expert, first, rows;  // As in a Run.
  uint32_t scale_row;            // Where its scales start, which is at a block.
  uint32_t column;

  // The MMA's width. What lies past `rows` reaches only sums that are never stored.
  __device__ uint32_t padded_rows() const { return padded_run_rows(rows); }
};

// A dense product takes swapped tiles only if its tokens are one run. With more, the other tiles
// have the better order for L2, and store whole lines.
struct DenseRun {
  int m;

  __device__ void await() const {}
  __device__ int count() const { return 1; }
  __device__ Run at(int) const { return {0, 0, m}; }
};

struct RoutedRuns {
  Routing routing;

  __device__ void await() const { ptx::griddepcontrol_wait(); }
  __device__ int count() const { return *routing.run_count; }
  __device__ Run at(int index) const { return routing.runs[index]; }
};

template <class Runs, int kWidth>
struct RunOrder {
  Runs runs;
  Divisor across;
  uint32_t scale_pitch;  // The rows of scales from one run to the next.

  // Tiles are dealt back and forth, so that runs listed longest first come out even.
  __device__ static uint32_t dealt(uint32_t round) {
    const uint32_t pair = blockIdx.x / kPairCtas, pairs = gridDim.x / kPairCtas;
    return round * pairs + (round % 2 ? pairs - 1 - pair : pair);
  }

  // Only the device knows how many runs there are, so the grid may have pairs to spare.
  __device__ bool leaves_idle(uint32_t pair) const {
    runs.await();
    return pair >= runs.count() * across.value;
  }

  // Whole warps call this. The shuffles tell ptxas that the place is uniform.
  __device__ RunPlace locate(uint32_t index) const {
    const auto uniform = [](int x) -> uint32_t { return __shfl_sync(0xffffffff, x, 0); };
    const uint32_t down = across.quotient(index);
    const Run run = runs.at(down);
    return {uniform(run.expert), uniform(run.first), uniform(run.rows), down * scale_pitch,
            (index - down * across.value) * kWidth};
  }

  template <class Visit>
  __device__ void for_each(RunPlace place, Visit visit) const {
    const uint32_t tiles = __shfl_sync(0xffffffff, runs.count(), 0) * across.value;
    for (uint32_t round = 0;;) {
      visit(place, round);
      const uint32_t index = dealt(++round);
      if (index >= tiles) break;
      place = locate(index);
    }
  }
};

}  // namespace nvfp4::sm100
