// From a team's sums to c.
#pragma once

#include "kernels/portable/tile.cuh"

namespace nvfp4::portable {

// Adds the sums of a team's warps from `member` on, kCount at a time while so many are left.
template <int kCount>
__device__ void add_up(float4& s, const float4* sums, u32& member, u32 team_warps) {
#pragma unroll 1
  for (; member + kCount <= team_warps; member += kCount) {
    for (int i = 0; i < kCount; ++i) {
      const float4 v = (sums + 32 * member)[32 * i];
      s.x += v.x, s.y += v.y, s.z += v.z, s.w += v.w;
    }
  }
  if constexpr (kCount > 1) add_up<kCount == 8 ? 4 : 1>(s, sums, member, team_warps);
}

struct GatedOutput {
  // x and y are the gate's sums for two tokens, and z and w are up's. The second token's output
  // lies `next` further on, and that is 0 if there is no second.
  template <class E>
  __device__ static void finish(const E& e, float4 sum, uint16_t* c, int64_t row, int, int next) {
    const auto upper = e.row(row), lower = e.row(row + !!next);
    e.early(sum.x, sum.y, upper, lower);
    e.store(c, {e.combine(sum.x, sum.z, upper)});
    if (next) e.store(c + next, {e.combine(sum.y, sum.w, lower)});
  }
};

// The team's warps take the MMAs' fragments in turn.
template <class Tile>
__device__ void store_tile(const Problem& p, const typename Tile::Epilogue& epilogue,
                           const Place& tile, const float4* sums, u32 member, u32 team_warps) {
  constexpr int kOctets = Tile::kOctets;
#pragma unroll 1
  for (u32 i = member; i < tile.units * kOctets; i += team_warps) {
    const u32 token = i % kOctets * 8 + lane() % 4 * 2;
    const u32 column = Tile::weight_row(tile.first_unit + i / kOctets, 0, lane() / 4);
    const int64_t row = int64_t{tile.batch} * p.m + tile.first_row + token;
    auto* c = (typename Tile::Epilogue::Output*)p.c + row * p.n + column;
    float4 sum = {};
    u32 added = 0;
    add_up<8>(sum, sums + i * (32 * team_warps), added, team_warps);
    if (token >= tile.rows || column >= p.n) continue;
    Tile::Output::finish(epilogue, sum, c, row, column, token + 1 < tile.rows ? p.n : 0);
  }
}

}  // namespace nvfp4::portable
