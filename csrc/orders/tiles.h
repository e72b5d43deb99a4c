// Tiles of one size, numbered. Each order's numbering is defined in the file named.
#pragma once

#include <cstdint>

#include "core/operation.h"

namespace nvfp4 {

// Where a tile lies. Its first `rows` rows exist.
struct Place {
  uint32_t row, rows, column, batch;
  int64_t c_row;  // Counted over all batches.
};

template <int kRows, int kColumns>
struct DenseTiles;  // dense_tiles.cuh
template <int kRows, int kColumns>
struct RoutedTiles;  // routed_tiles.cuh

template <class Op, int kRows, int kColumns>
using TilesFor = std::conditional_t<kHasOrder<Op, Dense>, DenseTiles<kRows, kColumns>,
                                    RoutedTiles<kRows, kColumns>>;

}  // namespace nvfp4
