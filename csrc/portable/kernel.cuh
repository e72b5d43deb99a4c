// The kernel for few tokens, and for GPUs that have no other. See docs/portable.md.
//
// A team of warps takes one piece of c after another. Its warps take turns along K, each through a
// stage of its own, and meet only to add up their sums, always in the same order.
#pragma once

#include "epilogue/silu.cuh"
#include "portable/feed.cuh"

namespace nvfp4::portable {

// Adds one step of K to a warp's sums. Those of successive groups and units lie `stride` apart.
template <class Tile, class Feed>
__device__ void multiply(float4* sums, u32 stride, u32 units, Feed& feed) {
  using Decode = typename Tile::Activations::Decode;
  constexpr auto mma = ptx::mma_m16n8k16<typename Decode::Element>;
  constexpr int kGroups = Tile::kGroups;
  decltype(Tile::Tokens::read(*feed.stage.tokens)) tokens[kGroups];
  feed.take([&] {
    for (int g = 0; g < kGroups; ++g) tokens[g] = Tile::Tokens::read(feed.stage.tokens[g]);
  });
  uint4 x[kGroups][8];
  for (int i = 0; i < 8 * kGroups; ++i) x[i / 8][i % 8] = tokens[i / 8].word(i % 8);

#pragma unroll 1
  do {
    Share<Decode> sides[2];
    float4 sum[kGroups];
    feed.take([&] {
      const UnitStage& unit = feed.take_turn(feed.reading);
      for (int i : {0, 1}) sides[i] = Share<Decode>::of(unit.codes[i], unit.scales[i]);
      for (int g = 0; g < kGroups; ++g) sum[g] = sums[g * stride];
    });
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint4 v = sides[0].word(i), w = sides[1].word(i);
      for (int g = 0; g < kGroups; ++g) mma(sum[g], {v.x, w.x, v.y, w.y}, x[g][i].x, x[g][i].y);
      for (int g = 0; g < kGroups; ++g) mma(sum[g], {v.z, w.z, v.w, w.w}, x[g][i].z, x[g][i].w);
    }
    for (int g = 0; g < kGroups; ++g, sums += stride) *sums = sum[g];
  } while (--units);
}

// Adds the sums of the warps from `part` on, kCount at a time, while so many are left.
template <int kCount>
__device__ void add_up(float4& s, const float4* sums, u32& part, u32 parts) {
#pragma unroll 1
  for (; part + kCount <= parts; part += kCount) {
    for (int i = 0; i < kCount; ++i) {
      const float4 v = (sums + 32 * part)[32 * i];
      s.x += v.x, s.y += v.y, s.z += v.z, s.w += v.w;
    }
  }
  if constexpr (kCount > 1) add_up<kCount == 8 ? 4 : 1>(s, sums, part, parts);
}

// x and y are the gate's sums for two tokens, and z and w are up's. `next` is 0 if there is one.
template <class E, std::enable_if_t<E::kGated, int> = 0>
__device__ void finish(const E& e, float4 sum, uint16_t* c, int64_t row, int, int next) {
  const auto upper = e.row(row), lower = e.row(row + !!next);
  e.early(sum.x, sum.y, upper, lower);
  store(e, c, {e.combine(sum.x, sum.z, upper)});
  if (next) store(e, c + next, {e.combine(sum.y, sum.w, lower)});
}

// If all the warps asked at once, none could begin until nearly all had their data. So they start
// in fours, one for each scheduler, at about the rate at which memory serves them.
__device__ inline void wait_for_turn(u32 warp) {
  constexpr u32 kCyclesApart = 500;
  for (const u32 start = clock(); warp >= 4 && u32(clock()) - start < warp / 4 * kCyclesApart;) {
  }
}

template <class Tile>
__global__ void __launch_bounds__(32 * Tile::kWarps, 1)
    portable_kernel(const __grid_constant__ typename Tile::Params params) {
  using Epilogue = typename Tile::Epilogue;
  constexpr int kGroups = Tile::kGroups;
  extern __shared__ __align__(128) uint4 shared[];
  const Problem& p = params.p;
  const auto& order = params.order.open();
  const u32 parts = params.parts, warp = ptx::warp_index();
  const u32 team = warp * params.inverse >> 15, part = warp - team * parts;
  auto* stages = (typename Tile::Stage*)shared;
  u32 index = team * gridDim.x + blockIdx.x;
  Feed<Tile, decltype(order)> feed{params, p, order, stages[warp], index, part * kStepK};
  feed.aim();
  if (feed.index >= order.pieces) return;
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  wait_for_turn(warp);
  feed.load_tokens(), ptx::cp_async_commit();
  feed.load_unit(), ptx::cp_async_commit();

  const u32 stride = 32 * parts;
  float4* sums =
      (float4*)(stages + blockDim.x / 32) + team * params.room * kGroups * stride + lane();
  for (; index < order.pieces; index += params.teams) {
    const Piece piece = order.at(index);
    if (Tile::Order::kHasGaps && !piece.units) continue;
    const Epilogue epilogue(params.epilogue, Tile::Activations::kSumScale, piece.expert);
#pragma unroll 1
    for (u32 i = 0; i < piece.units * kGroups; ++i) sums[i * stride + 32 * part] = {};
    u32 k = feed.first_k;
#pragma unroll 1
    do multiply<Tile>(sums + 32 * part, stride, piece.units, feed);
    while ((k += parts * kStepK) < p.k);

    ptx::bar_sync(team, 32 * parts);
#pragma unroll 1
    for (u32 i = part; i < piece.units * kGroups; i += parts) {
      const u32 token = i % kGroups * 8 + lane() % 4 * 2;
      const u32 column = Tile::row(piece.first_unit + i / kGroups, 0, lane() / 4);
      const int64_t row = int64_t{piece.batch} * p.m + piece.first_row + token;
      auto* c = (typename Epilogue::Output*)p.c + row * p.n + column;
      float4 sum = {};
      u32 added = 0;
      add_up<8>(sum, sums + i * stride, added, parts);
      if (token >= piece.rows || column >= p.n) continue;
      finish(epilogue, sum, c, row, column, token + 1 < piece.rows ? p.n : 0);
    }
    if (Tile::Order::kOneRound) return;
    if (index + params.teams < order.pieces) ptx::bar_sync(team, 32 * parts);
  }
}

}  // namespace nvfp4::portable
