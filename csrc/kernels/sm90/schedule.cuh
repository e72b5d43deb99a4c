// The order of work. A worker is a CTA, or a pair of them, and stays for the whole launch.
//
// Workers first take whole tiles in turn. Where a last wave would leave many idle, the remaining
// tiles are shared: laid end to end along K, and cut into one equal range for each worker.
#pragma once

#include <algorithm>

#include "core/divisor.cuh"
#include "core/format.h"
#include "core/problem.h"
#include "orders/tiles.h"

namespace nvfp4::sm90 {

// Part of a tile's K, counted in halves of a stage.
struct Piece {
  uint32_t tile, first, halves;
  bool finishes = true;  // It reaches the end of K.
};

struct Schedule {
  uint32_t shared_tiles, shared_grains, tile_halves;
  // The grains that are dealt out may stop short of K. The rest go to the worker that finishes the
  // tile, and keep it busy while the others' sums are on their way.
  Divisor workers, tile_grains;
  uint32_t folded_halves;  // tile_halves if K's last stage has only one step, and otherwise 0.

  __device__ uint32_t range_start(uint32_t worker) const {
    return workers.quotient(worker * shared_grains);
  }

  __device__ uint32_t tile_start(uint32_t grain) const {
    return tile_grains.quotient(grain) * tile_grains.value;
  }

  // Whether a worker's range stops short of the end of a tile.
  __device__ bool sends(uint32_t worker) const {
    return tile_start(range_start(worker + 1)) != range_start(worker + 1);
  }

  // How many workers, at most 32, have parts of a tile that this one finishes. For a whole warp.
  __device__ uint32_t senders(uint32_t worker) const {
    const uint32_t origin = tile_start(range_start(worker)), back = threadIdx.x % 32;
    const bool finishes = range_start(worker + 1) >= origin + tile_grains.value;
    return __popc(
        __ballot_sync(~0u, finishes && back < worker && range_start(worker - back) > origin));
  }

  // Calls visit(piece) for all of a worker's work. It takes its range backwards: the one piece that
  // another worker will wait for comes first, and the one for which it must wait comes last.
  template <int kGrain, bool kOnlyFirst, class Visit>
  __device__ void for_each(uint32_t worker, uint32_t tiles, Visit visit) const {
    const uint32_t whole_tiles = tiles - shared_tiles, start = range_start(worker);
    for (uint32_t tile = worker, end = range_start(worker + 1);
         tile < whole_tiles || end > start;) {
      Piece piece{tile, 0, tile_halves};
      if (tile < whole_tiles) {
        tile += workers.value;
      } else {
        const uint32_t shared = tile_grains.quotient(end - 1), origin = tile_start(end - 1);
        const uint32_t from = max(start, origin);
        const uint32_t first = (from - origin) * kGrain;
        piece = {whole_tiles + shared, first, (end - from) * kGrain,
                 end - origin == tile_grains.value};
        if (piece.finishes) piece.halves = tile_halves - first;
        end = from;
      }
      visit(piece);
      if (kOnlyFirst) return;
    }
  }
};

// Calls visit(half, left) for each half of a piece: which of its stage it is, and how many halves
// follow that stage, or -1 if it is short. Returns whether the last stage was whole.
template <class Visit>
__device__ bool walk_halves(int halves, Visit visit) {
  int left = halves - 2;
#pragma unroll 1
  for (; left >= 0; left -= 2) visit(0, left), visit(1, left);
  if (left == -1) visit(0, -1);
  return left != -1;
}

}  // namespace nvfp4::sm90
