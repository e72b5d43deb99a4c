// From a consumer's sums to c. No stage or slot is needed, so the next tile's are already filling.
#pragma once

#include "epilogue/silu.cuh"
#include "sm90/multiply.cuh"

namespace nvfp4::sm90 {

inline constexpr int kFirstTrayBarrier = 8;

// A thread's kRun outputs in each of two rows, from the four sums at `at` in each panel.
template <class Tile, class Epilogue, class Row>
__device__ void finish(float (&outputs)[2][Tile::kRun], const Epilogue& epilogue,
                       typename Tile::Sums& sums, int at, const Row (&rows)[2],
                       const float (&columns)[Tile::kRun]) {
#pragma unroll
  for (int p = 0; p < Tile::kPanelsEach; ++p) {
    float* s = &sums[p][at];
    if constexpr (Epilogue::kGated) {
      epilogue.early(s[0], s[1], rows[0], rows[1]);
      for (int r : {0, 1}) outputs[r][p] = epilogue.combine(s[r], s[2 + r], rows[r]);
    } else {
      for (int j : {0, 1, 2, 3}) {
        outputs[j % 2][2 * p + j / 2] = epilogue.finish(s[j], rows[j % 2], columns[2 * p + j / 2]);
      }
    }
  }
}

// An SM sends L2 a request about every other cycle, whatever its size. So half sectors are first
// gathered into rows of 64 bytes, which this carries to c.
template <class Tile>
__device__ void empty_tray(const Cta<Tile>& cta, const typename Tile::Tray& tray, Place place,
                           int consumer) {
  const int n = cta.params.n, row = threadIdx.x % kWarpgroupThreads / 4, vector = threadIdx.x % 4;
  const int column = place.column + consumer * kPanelColumns + vector * 8;
  auto* to = cta.params.c + (place.c_row + row) * n + column;
#pragma unroll
  for (int top = 0; top < Tile::kRows; top += 32, to += int64_t{32} * n) {
    if (column < n && top + row < place.rows)
      *reinterpret_cast<uint4*>(to) = tray[top + row][vector];
  }
}

template <class Tile>
__device__ void store_tile(const Cta<Tile>& cta, typename Tile::Sums& sums, Place place, int warp) {
  using Epilogue = typename Tile::Epilogue;
  constexpr int kFours = Tile::kOutputRows / 8;
  const int n = cta.params.n, consumer = warp / kWarpgroupWarps;
  const int row = cta.source_row(0) + threadIdx.x % 4 * 2,
            column = place.column + first_column<Tile>(warp);

  // All that the epilogue reads is asked for at once.
  const Epilogue epilogue(cta.params.epilogue, Tile::Op::Activations::kSumScale, place.batch);
  typename Epilogue::Row rows[kFours][2];
  float columns[Tile::kRun];
#pragma unroll
  for (int i = 0; i < 2 * kFours; ++i) {
    rows[i / 2][i % 2] = epilogue.row(place.c_row + min(row + i / 2 * 8 + i % 2, place.rows - 1));
  }
  if constexpr (!Epilogue::kGated) {
    for (int j = 0; j < Tile::kRun; ++j) columns[j] = epilogue.column(min(column + j, n - 1));
  }

  auto& tray = cta.shared.trays[consumer];
  const auto sync = [&] { ptx::bar_sync(kFirstTrayBarrier + consumer, kWarpgroupThreads); };
  if (Tile::kHasTrays) sync();
  const int rows_left = column < n ? place.rows - row : 0;
  auto* to = cta.params.c + (place.c_row + row) * n + column;
#pragma unroll
  for (int i = 0; i < kFours; ++i, to += int64_t{8} * n) {
    float outputs[2][Tile::kRun];
    finish<Tile>(outputs, epilogue, sums, 4 * i, rows[i], columns);
    for (int r : {0, 1}) {
      if constexpr (Tile::kHasTrays) {
        store(epilogue, reinterpret_cast<uint16_t*>(tray[row + 8 * i + r]) + column % kPanelColumns,
              outputs[r]);
      } else if (8 * i + r < rows_left) {
        store(epilogue, to + r * n, outputs[r]);
      }
    }
  }
  if (Tile::kHasTrays) sync(), empty_tray(cta, tray, place, consumer);
  __syncwarp();
}

}  // namespace nvfp4::sm90
