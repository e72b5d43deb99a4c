// The order of work: which tiles a pair takes, and how it walks along K in each.
#pragma once

#include <cstdint>

#include "core/divisor.cuh"
#include "core/pipeline.cuh"
#include "core/problem.h"
#include "sm100/tile.cuh"

namespace nvfp4::sm100 {

// Where a tile starts in c.
struct Place {
  uint32_t row, column, batch;
};

inline int64_t count_tiles(const Problem& p, int width) {
  return int64_t{ceil_div(p.m, kTileRows)} * ceil_div(p.n, width) * p.l;
}

// Pair i takes tiles i, i + pairs, and so on. Tiles that run together sweep the smaller of A and
// the weights, which can then stay in L2 while the larger is read once.
struct TileOrder {
  uint32_t tiles;
  uint32_t width;
  bool rows_first;
  Divisor inner, outer;

  static TileOrder of(const Problem& p, int width) {
    const int64_t tiles = count_tiles(p, width);
    const Divisor down(ceil_div(p.m, kTileRows)), across(ceil_div(p.n, width));
    const bool rows_first = p.m <= 2 * int64_t{p.n};
    return {uint32_t(tiles), uint32_t(width), rows_first, rows_first ? down : across,
            rows_first ? across : down};
  }

  __device__ Place locate(uint32_t index) const {
    const uint32_t sweep = inner.quotient(index), batch = outer.quotient(sweep);
    const uint32_t i = index - sweep * inner.value, j = sweep - batch * outer.value;
    return {(rows_first ? i : j) * kTileRows, (rows_first ? j : i) * width, batch};
  }

  __device__ Place first() const { return locate(blockIdx.x / kPairCtas); }

  // Calls visit(place, round) for each of this pair's tiles. The caller brings first(), which it
  // can work out while it waits for something else.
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

// Calls visit(products, k, at) along one tile's K: both products together, except that the
// last stages are walked twice, first for the gate and then for the up product. Loads follow this
// order too. Loading is the bottleneck, so the gate can finish early only if its operands do.
template <class Tile, class Visit>
__device__ void walk_k(int stages, RingCursor<Tile::kStages>& ring, Visit visit) {
  const int split = max(stages - Tile::kGateLeadStages, 0);
#pragma unroll 1
  for (int k = 0; k < split; ++k, ring.advance()) {
    visit(Products<true, true>{}, k, ring);
  }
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
