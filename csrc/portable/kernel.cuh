// The kernel for few tokens, and for GPUs that have no other. See docs/portable.md.
//
// A team of warps takes one piece of c after another. Its warps take turns along K, each through a
// stage of its own, and meet only to add up their sums, always in the same order.
#pragma once

#include "epilogue/silu.cuh"
#include "portable/feed.cuh"
#include "ptx/cluster.cuh"

namespace nvfp4::portable {

__device__ inline void add(float4& s, float4 v) { s.x += v.x, s.y += v.y, s.z += v.z, s.w += v.w; }

// One step of K. Each unit is a group of copies, and is refilled as soon as it has been read. A
// lone group of tokens has two sets of sums, so that no MMA waits for the one before.
template <class Tile, class Feed>
__device__ void multiply(float4 (*sums)[kUnits], int units, Feed& feed) {
  using Decode = typename Tile::Activations::Decode;
  constexpr auto mma = ptx::mma_m16n8k16<typename Decode::Element>;
  uint4 x[Tile::kGroups][8], codes[4];
  u32 scales[2][2 * kUnits];
  ptx::cp_async_wait<kUnits - 1>();
  __syncwarp();
  for (int half : {0, 1}) {
    auto* pairs =
        (uint16_t*)feed.stage.scales[half] + (lane() & 2) * 8 + lane() / 4 * 2 + lane() % 2;
    for (int i = 0; i < 2 * kUnits; ++i) scales[half][i] = pairs[32 * i];
    for (int g = 0; g < Tile::kGroups; ++g) {
      Tile::Tokens::read(feed.stage.tokens[g], half, x[g] + 4 * half);
    }
  }
  __syncwarp();
  feed.load_scales_and_tokens();
#pragma unroll
  for (int u = 0; u < kUnits; ++u) {
    if (u) ptx::cp_async_wait<kUnits - 1>();
    __syncwarp();
    if (!u || u < units) {
      for (int i = 0; i < 4; ++i) codes[i] = feed.stage.codes[u][i % 2][own(i / 2)];
      __syncwarp();
      feed.load_unit(u);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const auto decode = [&](int side) {
          const auto pair = Decode::scales(scales[i / 4][2 * u + side]);
          return Decode::word((&codes[i / 4 * 2 + side].x)[i % 4], pair, i & 2);
        };
        const uint4 v = decode(0), w = decode(1);
        for (int g = 0; g < Tile::kGroups; ++g) {
          mma(sums[g][u], {v.x, w.x, v.y, w.y}, x[g][i].x, x[g][i].y);
          mma(sums[g + (Tile::kGroups == 1)][u], {v.z, w.z, v.w, w.w}, x[g][i].z, x[g][i].w);
        }
      }
    } else if (u < feed.units) {
      feed.load_unit(u);
    }
    ptx::cp_async_commit();
  }
  feed.advance();
}

// x and y are the gate's sums for two tokens, and z and w are up's. `next` is 0 if there is one.
template <class E, std::enable_if_t<E::kGated, int> = 0>
__device__ void finish(const E& e, float4 sum, uint16_t* c, int64_t row, int, int next) {
  const auto upper = e.row(row), lower = e.row(row + !!next);
  e.early(sum.x, sum.y, upper, lower);
  store(e, c, {e.combine(sum.x, sum.z, upper)});
  if (next) store(e, c + next, {e.combine(sum.y, sum.w, lower)});
}

template <class Tile>
__global__ void __launch_bounds__(32 * Tile::kWarps, 1)
    portable_kernel(const __grid_constant__ typename Tile::Params params) {
  using Epilogue = typename Tile::Epilogue;
  extern __shared__ __align__(128) uint4 stages[];
  const Problem& p = params.p;
  const auto& order = params.order.open();
  const u32 parts = params.parts.value, warp = ptx::warp_index();
  const u32 team = params.parts.quotient(warp), part = warp - team * parts;
  auto* shared = (typename Tile::Shared*)stages + team * parts;
  u32 index = team * gridDim.x + blockIdx.x;
  Feed<Tile, decltype(order)> feed{params, p, order, shared[part], index, part * kStepK};
  // Warps 0 to 3 go first, so that their data come soon.
  if (warp >= 4) ptx::bar_sync(15, blockDim.x);
  feed.aim();
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  feed.load_scales_and_tokens();
  for (int u = 0; u < kUnits; ++u) {
    if (!u || u < feed.units) feed.load_unit(u);
    ptx::cp_async_commit();
    if (!u && warp < 4) ptx::bar_arrive(15, blockDim.x);
  }
  feed.advance();

  for (; index < order.pieces; index += params.teams) {
    const Piece piece = order.at(index);
    const Epilogue epilogue(params.epilogue, Tile::Activations::kSumScale, piece.expert);
    float4 sums[Tile::kGroups + 1][kUnits] = {};
#pragma unroll 1
    for (u32 k = feed.first_k; k < p.k; k += parts * kStepK)
      multiply<Tile>(sums, piece.units, feed);
    for (int u = 0; u < kUnits && Tile::kGroups == 1; ++u) add(sums[0][u], sums[1][u]);

#pragma unroll
    for (int g = 0; g < Tile::kGroups; g += Tile::kAddedAtOnce) {
      ptx::bar_sync(team, 32 * parts);
      for (int i = 0; i < Tile::kAddedAtOnce; ++i) {
        for (int u = 0; u < kUnits; ++u) shared[part].sums[i][u][lane()] = sums[g + i][u];
      }
      ptx::bar_sync(team, 32 * parts);
      // A warp finishes a pair of tokens at a time.
#pragma unroll 1
      for (u32 pair = part; pair < 4 * Tile::kAddedAtOnce; pair += parts) {
        const u32 u = lane() % 4, token = 8 * g + 2 * pair;
        const u32 column = Tile::row(piece.first_unit + u, 0, lane() / 4);
        if (token >= piece.rows || u >= piece.units || column >= p.n) break;
        float4 sum = {};
#pragma unroll 4
        for (u32 i = 0; i < parts; ++i)
          add(sum, shared[i].sums[pair / 4][u][lane() - u + pair % 4]);
        const int64_t row = int64_t{piece.batch} * p.m + piece.first_row + token;
        auto* c = (typename Epilogue::Output*)p.c + row * p.n + column;
        finish(epilogue, sum, c, row, column, token + 1 < piece.rows ? p.n : 0);
      }
    }
  }
  ptx::cp_async_wait<0>();
}

}  // namespace nvfp4::portable
