// The tiles of an expert layer on Hopper: each run of rows, across all columns.
#pragma once

#include "library/operation.h"
#include "sm90/schedule.cuh"

namespace nvfp4::sm90 {

template <int kRows, int kColumns>
struct TileOrder<kRows, kColumns, true> {
  const Run* runs;
  const int* run_count;
  Divisor across;

  // Only the device knows the true number, so this is a bound.
  static int64_t count(const Operation& p) {
    return int64_t{p.routing.most_runs} * ceil_div(p.n, kColumns);
  }

  static TileOrder of(const Operation& p) {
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

}  // namespace nvfp4::sm90
