// The tiles of an expert layer: each run of rows, across all columns.
#pragma once

#include "core/divisor.cuh"
#include "core/format.h"
#include "orders/routed.h"
#include "orders/tiles.h"

namespace nvfp4 {

template <int kRows, int kColumns>
struct RoutedTiles {
  const Run* runs;
  const int* run_count;
  Divisor across;

  // Only the device knows the true number, so this is a bound.
  template <class P>
  static int64_t count(const P& p) {
    return int64_t{p.most_runs(kRows)} * ceil_div(p.n, kColumns);
  }

  template <class P>
  static int64_t likely_count(const P& p) {
    return int64_t{p.likely_runs(kRows)} * ceil_div(p.n, kColumns);
  }

  template <class P>
  static RoutedTiles of(const P& p) {
    return {p.routing.runs, p.routing.run_count, Divisor(ceil_div(p.n, kColumns))};
  }

  __device__ uint32_t size() const { return *run_count * across.value; }

  __device__ Place locate(uint32_t index) const {
    const uint32_t down = across.quotient(index);
    const Run run = runs[down];
    return {uint32_t(run.first), uint32_t(run.rows), (index - down * across.value) * kColumns,
            uint32_t(run.expert), run.first};
  }
};

}  // namespace nvfp4
