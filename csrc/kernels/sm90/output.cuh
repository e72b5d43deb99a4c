// From a consumer's sums to c. No stage or slot is needed, so the next tile's are already filling.
#pragma once

#include "kernels/sm90/multiply.cuh"

namespace nvfp4::sm90 {

// A warp has only 16 or 32 bytes of each row, and an SM sends L2 a request about every other cycle
// whatever its size. So a consumer with room for it gathers its outputs for TMA.
template <class Tile>
struct Tray {
  const Cta<Tile>& cta;
  Place place;
  int consumer;

  __device__ static bool is_sender() { return threadIdx.x % kWarpgroupThreads == 0; }
  __device__ void sync() const { ptx::bar_sync(Tile::kConsumers + consumer, kWarpgroupThreads); }

  // The swizzle is as wide as a row, and repeats after 8 of them.
  __device__ uint16_t* at(uint32_t row, uint32_t column) const {
    const uint32_t index = row * Tile::kTrayColumns + column % Tile::kTrayColumns;
    return &cta.shared.trays[consumer][index ^ (index / 8 & (Tile::kTrayColumns - 8))];
  }

  __device__ void wait_until_empty() const {
    if (is_sender()) ptx::bulk_wait_group_read();
    sync();
  }

  __device__ void send(uint32_t top) const {
    ptx::fence_proxy_async();
    sync();
    if (!is_sender()) return;
    const ptx::Box box{place.column + consumer * Tile::kTrayColumns,
                       place.row + cta.source_row(top), place.batch};
    ptx::tma_store(cta.params.tray_map, box, shared_address(at(top, 0)));
    ptx::bulk_commit_group();
  }
};

// Makes a thread's outputs in two rows, from the four sums at `at` in each panel.
template <class Tile>
struct GatedOutput {
  using Epilogue = typename Tile::Epilogue;
  const Epilogue& epilogue;

  __device__ void read_columns(int /*first*/, int /*twist*/, int /*n*/) {}

  __device__ void finish(float (&outputs)[2][Tile::kOwnColumns], typename Tile::Sums& sums, int at,
                         const typename Epilogue::Row (&rows)[2]) const {
#pragma unroll
    for (int p = 0; p < Tile::kPanelsEach; ++p) {
      float* s = &sums[p][at];
      epilogue.early(s[0], s[1], rows[0], rows[1]);
#pragma unroll
      for (int r = 0; r < 2; ++r) outputs[r][p] = epilogue.combine(s[r], s[2 + r], rows[r]);
    }
  }
};

template <int kOwnColumns>
__device__ void untwist(float (&values)[kOwnColumns], int twist) {
#pragma unroll
  for (int bit = 1; bit < kOwnColumns; bit *= 2) {
#pragma unroll
    for (int j = 0; j < kOwnColumns; ++j) {
      if (j & bit) continue;
      const float low = values[j], high = values[j | bit];
      values[j] = twist & bit ? high : low, values[j | bit] = twist & bit ? low : high;
    }
  }
}

template <class Tile, class Epilogue>
__device__ void store_tile(const Cta<Tile>& cta, const Epilogue& epilogue,
                           typename Tile::Sums& sums, Place place, int warp) {
  constexpr int kFours = Tile::kOutputRows / 8;
  const int n = cta.params.n;
  const int row = cta.source_row(0) + ptx::fresh_tid() % 4 * 2,
            column = place.column + first_column<Tile>();

  const int turn = twist<Tile>(first_column<Tile>());

  // All that the epilogue reads is asked for at once.
  typename Epilogue::Row rows[kFours][2];
  OutputFor<Tile> output{epilogue};
#pragma unroll
  for (int i = 0; i < 2 * kFours; ++i) {
    rows[i / 2][i % 2] = epilogue.row(place.c_row + min(row + i / 2 * 8 + i % 2, place.rows - 1));
  }
  output.read_columns(column, turn, n);

  const int rows_left = column < n ? place.rows - row : 0;
  auto* to = cta.params.c + (place.c_row + row) * n + column;
  const Tray<Tile> tray{cta, place, warp / kWarpgroupWarps};
  if constexpr (Tile::kHasTrays && !Tile::kSplitsK) tray.wait_until_empty();
#pragma unroll
  for (int i = 0; i < kFours; ++i, to += int64_t{8} * n) {
    float outputs[2][Tile::kOwnColumns];
    output.finish(outputs, sums, 4 * i, rows[i]);
#pragma unroll  // Over {0, 1}, this loop would take the compiler longer.
    for (int r = 0; r < 2; ++r) {
      untwist(outputs[r], turn);
      if constexpr (Tile::kHasTrays) {
        epilogue.store(tray.at(row - cta.source_row(0) + r, column) + 8 * i * Tile::kTrayColumns,
                       outputs[r]);
        if (r == 1 && 8 * (i + 1) % Tile::kTrayRows == 0) tray.send(8 * (i + 1) - Tile::kTrayRows);
      } else if (8 * i + r < rows_left) {
        epilogue.store(to + r * n, outputs[r]);
      }
    }
  }
  __syncwarp();
}

}  // namespace nvfp4::sm90
