// A tray for an expert's tile. TMA would overwrite the next run's rows, since it clips a box only
// at the tensor's edge. So the consumer's threads copy the rows, 16 bytes each at a time.
#pragma once

#include "kernels/sm90/output.cuh"

namespace nvfp4::sm90 {

template <class Tile>
struct RoutedTray : Tray<Tile> {
  __device__ void wait_until_empty() const { this->sync(); }

  __device__ void send(uint32_t top) const {
    constexpr uint32_t kAcross = Tile::kTrayColumns / 8, kDown = kWarpgroupThreads / kAcross;
    const Place& place = this->place;
    const uint32_t thread = ptx::fresh_tid() % kWarpgroupThreads, n = this->cta.params.n;
    const uint32_t column =
        place.column + this->consumer * Tile::kTrayColumns + thread % kAcross * 8;
    const uint32_t end = column < n ? min(top + Tile::kTrayRows, place.rows) : 0;
    auto* to = this->cta.params.c + place.c_row * n + column;
    this->sync();
#pragma unroll
    for (uint32_t down = 0; down < Tile::kTrayRows; down += kDown) {
      const uint32_t row = top + down + thread / kAcross;
      if (row < end) {
        *reinterpret_cast<uint4*>(to + uint64_t{row} * n) =
            *reinterpret_cast<const uint4*>(this->at(row, column));
      }
    }
  }
};

}  // namespace nvfp4::sm90
