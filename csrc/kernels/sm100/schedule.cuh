// The order of work: which tiles a pair takes, and how it walks along K in each.
#pragma once

#include <cstdint>

#include "core/divisor.cuh"
#include "core/pipeline.cuh"
#include "core/problem.h"
#include "kernels/sm100/tile.cuh"

namespace nvfp4::sm100 {

// Where a tile starts in c.
struct Place {
  uint32_t row, column, batch;
};

// Pair i takes tiles i, i + pairs, and so on. Tiles that run together sweep the smaller of A and
// the weights, which can then stay in L2 while the larger is read once.
template <class Tile>
struct TileOrder {
  uint32_t tiles;
  bool rows_first;
  Divisor inner, outer;

  static int down(const Problem& p) { return ceil_div(p.m, Tile::kRows); }
  static int across(const Problem& p) { return ceil_div(p.n, Tile::kWidth); }
  static int64_t count(const Problem& p) { return int64_t{down(p)} * across(p) * p.l; }

  static TileOrder of(const Problem& p) {
    const bool rows_first = p.m <= 2 * int64_t{p.n};
    return {uint32_t(count(p)), rows_first, Divisor(rows_first ? down(p) : across(p)),
            Divisor(rows_first ? across(p) : down(p))};
  }

  __device__ bool leaves_idle(uint32_t /*pair*/) const { return false; }

  __device__ Place locate(uint32_t index) const {
    const uint32_t sweep = inner.quotient(index), batch = outer.quotient(sweep);
    const uint32_t i = index - sweep * inner.value, j = sweep - batch * outer.value;
    return {(rows_first ? i : j) * Tile::kRows, (rows_first ? j : i) * Tile::kWidth, batch};
  }

  // Calls visit(place, round) for each of this pair's tiles. `place` is its first.
  template <class Visit>
  __device__ void for_each(Place place, Visit visit) const {
    for (uint32_t round = 0, index = blockIdx.x / kPairCtas;; ++round) {
      visit(place, round);
      index += gridDim.x / kPairCtas;
      if (index >= tiles) break;
      place = locate(index);
    }
  }
};

// The products that one visit to a stage serves.
template <bool kGate_, bool kUp_>
struct Products {
  static constexpr bool kGate = kGate_, kUp = kUp_;
};
using Both = Products<true, true>;

// Calls visit(products, k, at) along one tile's K from stage `first`: both products together,
// except that the last kLead stages are walked twice, first for the gate and then for the up
// product. Loads follow this order too. Loading is the bottleneck, so the gate can finish early
// only if its operands do.
template <class Tile, class Visit>
__device__ void walk_k(int first, int stages, RingCursor<Tile::kStages>& ring, Visit visit) {
  const int split = max(stages - Tile::kLead, first);
#pragma unroll 1
  for (int k = first; k < split; ++k, ring.advance()) {
    visit(Both{}, k, ring);
  }
  if (Tile::kLead == 0) return;
  RingCursor<Tile::kStages> ahead = ring;
#pragma unroll 1
  for (int k = split; k < stages; ++k, ahead.advance()) {
    visit(Products<true, false>{}, k, ahead);
  }
#pragma unroll 1
  for (int k = split; k < stages; ++k, ring.advance()) {
    visit(Products<false, true>{}, k, ring);
  }
}

}  // namespace nvfp4::sm100
