// A warp's loads.
//
// For each of its stages of each of its tiles, a warp requests the tokens and then each unit. It
// stays two requests ahead of the multiplication: one leaves too few bytes in flight for a wide
// layer, and with more the first data arrive later, behind the others.
//
// Whatever lies past M, N or K is copied as zeros, so the main loop has no edges.
#pragma once

#include "kernels/portable/tile.cuh"
#include "ptx/mma.cuh"

namespace nvfp4::portable {

template <class Tile, class Order>
struct Feed {
  const typename Tile::Params& params;
  const Problem& p;
  const Order& order;
  typename Tile::Buffers& buffers;
  u32 index;             // Of the tile being requested.
  u32 first_k, k = p.k;  // Of this warp's first stage, and its latest. Past K, all is requested.
  u32 filling, reading;  // Which of the two buffers for units, in bytes.
  u32 units_left;        // To request in this stage.
  u32 row, end_row;      // The next unit's first row, and N, or 0 if this lane is past K.
  Place tile;
  const char *codes[2], *scales;  // This lane's addresses in the current stage, for row 0.
  typename Tile::TokenFeed tokens[Tile::kOctets];

  __device__ UnitStage& next_buffer(u32& offset) const {
    offset ^= sizeof(UnitStage);
    return *(UnitStage*)((char*)buffers.units + offset);
  }

  // Moves to this team's first tile from `index` on.
  __device__ void aim() {
    for (;; index += params.teams) {
      if (index >= order.tiles) return;
      tile = order.locate(index);
      if (!Tile::Order::kHasGaps || tile.units) break;
    }
    k = first_k;
    const u32 batch = tile.batch + tile.expert, second = Tile::weight_row(0, 1, 0);
    codes[0] = row_of(p.b1, batch, 0) + (k / 2 + lane() % 8 * 16);
    codes[1] = row_of(p.b2, batch, second) + (k / 2 + lane() % 8 * 16);
    // Eight lanes fetch each octet's scales: a sector from each of the stage's four blocks.
    const char *b1 = scales_of(p.b1, batch, k), *b2 = scales_of(p.b2, batch, k) + second * 16;
    scales = (lane() & 8 ? b2 : b1) + (lane() / 2 % 4 * kScaleBlockBytes + copied_to(0) % 2 * 16);
    for (int i = 0; i < Tile::kOctets; ++i) tokens[i].aim(order, tile, 8 * i);
  }

  __device__ void load_tokens() {
    for (int i = 0; i < Tile::kOctets; ++i) tokens[i].load(buffers.tokens[i], p, tile, 8 * i, k);
    units_left = tile.units, row = Tile::weight_row(tile.first_unit, 0, 0);
    end_row = k + lane() % 8 * 32 < p.k ? p.n : 0;
  }

  __device__ void load_unit() {
    // This is copied_to(0), ending in an operation that ptxas cannot split. See cp_async_once.
    const u32 to =
        ptx::shared_address(next_buffer(filling).codes[0] + lane()) ^ lane() / 8 % 2 * 16;
    const u32 own = row + lane() / 8 * 32;
    for (int i = 0; i < 4; ++i) {
      const char* from = codes[i / 2] + uint64_t{own + i % 2} * params.weight_strides[i / 2];
      ptx::cp_async_once(to + 512 * i, from, own < end_row);
    }
    // Padding among the scales may be NaN. It reaches only columns that are never stored.
    ptx::cp_async_once(to + offsetof(UnitStage, scales),
                       scales + 8ull * (row / 128 * p.k + row % 32 * 2), end_row, lane() < 16);
    row = ((row | 96) + Tile::weight_row(1, 0, 0)) & ~96;  // A carry out of 32 goes on to 128.
    --units_left;
  }

  // The next unit, or else the tokens of the next stage, even if that is another tile's.
  __device__ void request() {
    if (units_left) {
      load_unit();
    } else if (k < p.k) {
      const u32 skip = params.team_warps * kStageK;
      k += skip, codes[0] += skip / 2, codes[1] += skip / 2, scales += skip * 8;
      if (!Tile::Order::kOneRound && k >= p.k) index += params.teams, aim();
      if (k < p.k) load_tokens();
    }
    ptx::cp_async_commit();
  }

  // Waits for the older request, calls read(), and then makes the next.
  template <class Read>
  __device__ void take(Read read) {
    ptx::cp_async_wait<1>();
    __syncwarp();
    read();
    __syncwarp();
    request();
  }
};

}  // namespace nvfp4::portable
