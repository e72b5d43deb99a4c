// From a team's sums to c, for an expert's run.
//
// A run seldom fills its tile, and with a short K the stores weigh as much as a stage. So a warp
// takes two tokens of eight units at a time, which stores whole lines and skips the empty rows.
#pragma once

#include "kernels/portable/output.cuh"

namespace nvfp4::portable {

// An expert's order returns this, and so chooses the store_tile below.
struct RunPlace : Place {};

// `left` and `right` are the fragments of neighbouring columns. `lower` chooses their second token.
template <class E>
__device__ void store_row(const E& e, float4 left, float4 right, bool lower, typename E::Output* c,
                          u32 row) {
  const auto factor = e.row(row);
  float first[] = {lower ? left.y : left.x, lower ? right.y : right.x};
  const float second[] = {lower ? left.w : left.z, lower ? right.w : right.z};
  if constexpr (E::kGated) {
    e.early(first[0], first[1], factor, factor);
    e.store(c, {e.combine(first[0], second[0], factor), e.combine(first[1], second[1], factor)});
  } else {
    const auto finish = [&](float sum) { return e.finish(sum, factor, {}); };
    e.store(c, {finish(first[0]), finish(first[1]), finish(second[0]), finish(second[1])});
  }
}

template <class Tile>
__device__ void store_tile(const Problem& p, const typename Tile::Epilogue& epilogue,
                           const RunPlace& tile, const float4* sums, u32 member, u32 team_warps) {
  const u32 quarter = lane() % 4;
  sums -= lane();
#pragma unroll 1
  for (u32 token = 2 * member; token < tile.rows; token += 2 * team_warps) {
#pragma unroll 1
    for (u32 unit = lane() / 4; unit < tile.units; unit += 8) {
      const float4* from = sums + (unit * Tile::kOctets + token / 8) * 32 * team_warps +
                           (4 * quarter + token / 2 % 4);
      float4 left = {}, right = {};
#pragma unroll 1
      for (u32 i = 0; i < team_warps; ++i, from += 32) {
        const float4 v = from[0], w = from[16];
        left = {left.x + v.x, left.y + v.y, left.z + v.z, left.w + v.w};
        right = {right.x + w.x, right.y + w.y, right.z + w.z, right.w + w.w};
      }
      const u32 row = tile.first_row + token;
      const u32 column = Tile::weight_row(tile.first_unit + unit, 0, quarter);
      auto* c = (typename Tile::Epilogue::Output*)p.c + uint64_t{row} * p.n + column;
      if (column >= p.n) continue;
      store_row(epilogue, left, right, false, c, row);
      if (token + 1 < tile.rows) store_row(epilogue, left, right, true, c + p.n, row + 1);
    }
  }
}

}  // namespace nvfp4::portable
