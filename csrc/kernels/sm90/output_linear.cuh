// Outputs with no gate. Compare GatedOutput.
#pragma once

#include "kernels/sm90/tile.cuh"

namespace nvfp4::sm90 {

template <class Tile>
struct LinearOutput {
  using Epilogue = typename Tile::Epilogue;
  const Epilogue& epilogue;
  typename Epilogue::Column columns[Tile::kOwnColumns];

  __device__ void read_columns(int first, int twist, int n) {
    for (int j = 0; j < Tile::kOwnColumns; ++j) {
      columns[j] = epilogue.column(min(first + (j ^ twist), n - 1));
    }
  }

  // A panel's four sums are two neighbouring columns.
  __device__ void finish(float (&outputs)[2][Tile::kOwnColumns], typename Tile::Sums& sums, int at,
                         const typename Epilogue::Row (&rows)[2]) const {
#pragma unroll
    for (int i = 0; i < 4 * Tile::kPanelsEach; ++i) {
      outputs[i % 2][i / 2] = epilogue.finish(sums[i / 4][at + i % 4], rows[i % 2], columns[i / 2]);
    }
  }
};

}  // namespace nvfp4::sm90
