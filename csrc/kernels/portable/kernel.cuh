// The portable kernel, for few tokens and for GPUs that have no other.
//
// It needs only sm_80's mma.sync and cp.async. Weights are the MMA's 16 rows and tokens its 8
// columns, and both are decoded in registers.
//
//   octet   8 rows of tokens or of weights
//   unit    an MMA's rows: an octet of b1 and the same of b2, or with no gate two octets of b1
//   tile    up to three octets of tokens, by as many units as shared memory has room to sum
//   team    the warps that share a tile. An SM has one CTA, of one or more teams
//
// There are no roles. A team's members take the stages of K in turn, each through buffers of its
// own, and meet only at the end of a tile.
//
//   barrier             who arrives and waits   what is then safe
//   cp.async's groups   a warp                  reading the older of its two requests
//   the team's, first   the team                adding up its members' sums, always in one order
//   the team's, again   the team                clearing those sums for the next tile
#pragma once

#include "kernels/portable/multiply.cuh"
#include "kernels/portable/order_dense.cuh"
#include "kernels/portable/output.cuh"
#include "kernels/portable/tokens_packed.cuh"

namespace nvfp4::portable {

// If all the warps asked at once, none could begin until nearly all had their data. So they start
// in fours, one for each scheduler, at about the rate at which memory serves them. nanosleep is too
// coarse for that.
__device__ inline void wait_for_turn(u32 warp) {
  constexpr u32 kCyclesApart = 500;
  for (const u32 start = clock(); warp >= 4 && u32(clock()) - start < warp / 4 * kCyclesApart;) {
  }
}

template <class Tile>
__global__ void __launch_bounds__(32 * Tile::kMostWarps, 1)
    portable_kernel(const __grid_constant__ typename Tile::Params params) {
  extern __shared__ __align__(128) uint4 shared[];
  const Problem& p = params.p;
  const auto& order = params.order.open();
  const u32 team_warps = params.team_warps, warp = ptx::warp_index();
  const u32 team = warp * params.inverse >> 15, member = warp - team * team_warps;
  auto* buffers = (typename Tile::Buffers*)shared;

  u32 index = team * gridDim.x + blockIdx.x;
  Feed<Tile, decltype(order)> feed{params, p, order, buffers[warp], index, member * kStageK};
  feed.aim();
  if (feed.index >= order.tiles) return;
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  wait_for_turn(warp);
  feed.load_tokens(), ptx::cp_async_commit();
  feed.load_unit(), ptx::cp_async_commit();

  // The sums follow the buffers, by team, unit, octet of tokens, member and lane.
  const u32 stride = 32 * team_warps;
  float4* sums =
      (float4*)(buffers + blockDim.x / 32) + team * params.room * Tile::kOctets * stride + lane();
  for (; index < order.tiles; index += params.teams) {
    const auto tile = order.locate(index);
    if (Tile::Order::kHasGaps && !tile.units) continue;
    const typename Tile::Epilogue epilogue(params.epilogue, Tile::Tokens::kSumScale, tile.expert);
#pragma unroll 1
    for (u32 i = 0; i < tile.units * Tile::kOctets; ++i) sums[i * stride + 32 * member] = {};
    u32 k = feed.first_k;
#pragma unroll 1
    do multiply_stage<Tile>(sums + 32 * member, stride, tile.units, feed);
    while ((k += team_warps * kStageK) < p.k);

    ptx::bar_sync(team, 32 * team_warps);
    store_tile<Tile>(p, epilogue, tile, sums, member, team_warps);
    if (Tile::Order::kOneRound) return;
    if (index + params.teams < order.tiles) ptx::bar_sync(team, 32 * team_warps);
  }
}

}  // namespace nvfp4::portable
