// Numbers the tiles of an expert layer. See DenseTiles for what an order offers.
//
// These two read what earlier kernels wrote, so open() waits unless that is known to be final.
#pragma once

#include "core/divisor.cuh"
#include "host/error.h"
#include "kernels/experts/early_reads.cuh"
#include "kernels/portable/head_start.cuh"
#include "kernels/portable/output_experts.cuh"
#include "orders/routed.h"
#include "orders/unsorted.h"
#include "ptx/cluster.cuh"

namespace nvfp4::portable {

// Only the device knows the number of runs, so it makes the cut. The host's guess would now and
// then be one run short, and that costs a whole round.
struct RoutedTiles {
  static constexpr bool kOneRound = false, kHasGaps = false;
  Routing routing;
  Sizes sizes;
  bool routing_is_final;
  HeadStart head_start;

  template <class P>
  static int64_t runs(const P& p, int height) {
    return p.likely_runs(height);
  }

  template <class P>
  RoutedTiles(const P& p, int height, Sizes sizes)
      : routing(p.routing), sizes(sizes), routing_is_final(p.routing_is_final), head_start(p) {
    const int64_t most = int64_t{p.most_runs(height)} * sizes.units;
    require(most < 1 << 30, "a layer must have under 2^30 tiles, but may have ", most);
  }

  // The first runs have one tile more than the cut gives them, so that the last round is full.
  struct Opened {
    const Routing& routing;
    Cut cut, finer = cut;
    u32 finer_runs, tiles;

    __device__ Opened(const Routing& routing, u32 runs, Sizes all)
        : routing(routing), cut(max(runs, 1), all) {
      ++finer.across;
      finer.units = all.units / finer.across, finer.wider = all.units % finer.across;
      const u32 idle = all.teams - 1 - (runs * cut.across + all.teams - 1) % all.teams;
      finer_runs = finer.units ? min(idle, runs) : 0;
      tiles = runs * cut.across + finer_runs;
    }

    __device__ u32 source(u32 row) const { return routing.sources ? routing.sources[row] : row; }
    __device__ RunPlace locate(u32 index) const {
      const bool is_finer = index < finer_runs * finer.across;
      const Cut own = is_finer ? finer : cut;
      if (!is_finer) index -= finer_runs;
      const Run run = routing.runs[index / own.across];
      return {own.place(0, run.expert, run.first, run.rows, index % own.across)};
    }
  };

  __device__ Opened open() const {
    if (routing_is_final) experts::begin_early_reads();
    head_start.request();
    // With no runs, the kernel would end without having waited.
    if (!routing_is_final || !*routing.run_count) ptx::griddepcontrol_wait();
    return Opened(routing, *routing.run_count, sizes);
  }
};

// Each pair is a run of one row. A pair whose expert is not here leaves a gap.
struct UnsortedTiles {
  static constexpr bool kOneRound = false, kHasGaps = true;
  ExpertIds ids;
  Cut cut;
  Divisor across, pairs_per_source;
  u32 tiles;

  template <class P>
  static int64_t runs(const P& p, int /*height*/) {
    return p.likely_rows;
  }

  template <class P>
  UnsortedTiles(const P& p, int height, Sizes sizes)
      : ids(p.ids),
        cut(runs(p, height), sizes),
        across(cut.across),
        pairs_per_source(p.pairs_per_source),
        tiles(p.m * cut.across) {
    const int64_t count = int64_t{p.m} * cut.across;
    require(count < 1 << 30, "a layer must have under 2^30 tiles, but has ", count);
  }

  __device__ const UnsortedTiles& open() const {
    ptx::griddepcontrol_wait();
    return *this;
  }

  __device__ u32 source(u32 row) const { return pairs_per_source.quotient(row); }

  __device__ RunPlace locate(u32 index) const {
    const u32 pair = across.quotient(index);
    const int expert = ids.expert(pair);
    Place place = cut.place(0, max(expert, 0), pair, 1, index - pair * cut.across);
    if (expert < 0) place.units = 0;
    return {place};
  }
};

}  // namespace nvfp4::portable
