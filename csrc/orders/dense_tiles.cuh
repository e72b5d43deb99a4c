// Numbers the tiles of a dense product.
#pragma once

#include <algorithm>

#include "core/divisor.cuh"
#include "core/format.h"
#include "core/problem.h"
#include "orders/tiles.h"

namespace nvfp4 {

template <int kRows, int kColumns>
struct DenseTiles {
  // Tiles run down a band, then across it, so that those which run together share their operands.
  static constexpr uint32_t kBand = 16;

  uint32_t m, tiles;
  Divisor batch_tiles, band_tiles, last_band;

  static int64_t count(const Problem& p) {
    return int64_t{ceil_div(p.m, kRows)} * ceil_div(p.n, kColumns) * p.l;
  }

  static int64_t likely_count(const Problem& p) { return count(p); }

  static DenseTiles of(const Problem& p) {
    const uint32_t down = ceil_div(p.m, kRows), across = ceil_div(p.n, kColumns);
    return {uint32_t(p.m), uint32_t(count(p)), Divisor(down * across),
            Divisor(std::min(down, +kBand) * across), Divisor((down - 1) % kBand + 1)};
  }

  __device__ uint32_t size() const { return tiles; }

  __device__ Place locate(uint32_t index) const {
    uint32_t batch = 0, band = 0;
    if (index >= band_tiles.value) {  // The first loads need not wait for these divisions.
      batch = batch_tiles.quotient(index);
      index -= batch * batch_tiles.value;
      band = band_tiles.quotient(index);
      index -= band * band_tiles.value;
    }
    const bool last = (band + 1) * kBand * kRows >= m;
    const uint32_t across = last ? last_band.quotient(index) : index / kBand;
    const uint32_t row = (band * kBand + index - across * (last ? last_band.value : kBand)) * kRows;
    return {row, min(m - row, kRows), across * kColumns, batch, int64_t{batch} * m + row};
  }
};

}  // namespace nvfp4
