// The kernel for few tokens, and for GPUs that have no other. Weights are mma.sync's rows, and
// tokens its 8 columns.
//
// A team of warps takes one piece of c after another. Its warps take turns along K, each through a
// ring of its own, and meet only to add up their sums, always in the same order.
#pragma once

#include "epilogue/silu.cuh"
#include "portable/feed.cuh"
#include "ptx/cluster.cuh"

namespace nvfp4::portable {

// x and y are two tokens' sums with a row of the first octet; z and w, of the second.
template <class Tile>
using Sums = float4[Tile::kGroups][kUnits];

// One step of K. Each part of the stage is refilled as soon as it has been read.
template <class Tile>
__device__ void multiply(Sums<Tile>& sums, int units, typename Tile::Stage& stage,
                         Feed<Tile>& feed) {
  using Decode = typename Tile::Op::Activations::Decode;
  using Element = typename Decode::Element;
  constexpr int kLaterGroups = Tile::kStages * kUnits - 1;
  const Step next = feed.step();
  ptx::cp_async_wait<kLaterGroups>();
  __syncwarp();
  uint4 x[Tile::kGroups][4];
  for (int g = 0; g < Tile::kGroups; ++g) Tile::Feed::read(stage.tokens[g], x[g]);
  const auto* pairs = reinterpret_cast<const uint16_t*>(stage.scales);
  uint32_t scales[kUnits][2];
  for (int i = 0; i < 2 * kUnits; ++i) {
    scales[i / 2][i % 2] = pairs[32 * i + lane() / 2 % 2 * 16 + lane() / 4 * 2 + lane() % 2];
  }
  __syncwarp();
#pragma unroll
  for (int u = 0; u < kUnits; ++u) {
    if (u) ptx::cp_async_wait<kLaterGroups>();
    if (!u || u < units) {
      const uint4 first = stage.codes[u][0][lane()], second = stage.codes[u][1][lane()];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4 v = Decode::word((&first.x)[i], Decode::scales(scales[u][0]), i / 2);
        const uint4 w = Decode::word((&second.x)[i], Decode::scales(scales[u][1]), i / 2);
        for (int g = 0; g < Tile::kGroups; ++g) {
          ptx::mma_m16n8k16<Element>(sums[g][u], {v.x, w.x, v.y, w.y}, {x[g][i].x, x[g][i].y});
          ptx::mma_m16n8k16<Element>(sums[g][u], {v.z, w.z, v.w, w.w}, {x[g][i].z, x[g][i].w});
        }
      }
    }
    feed.load(stage, u, next);
  }
}

// Stores two tokens' outputs, from one row of each of a unit's octets.
template <class Tile, class Epilogue>
__device__ void finish(const Problem& p, const Epilogue& epilogue, const Piece& piece, float4 sum,
                       int token, int unit, int i) {
  const int64_t row = int64_t{piece.batch} * p.m + piece.first_row + token;
  const uint32_t column = octet_row(Tile::octet(piece.first_unit + unit, 0), i);
  if (token >= piece.rows || unit >= piece.units || column >= p.n) return;
  const bool both = token + 1 < piece.rows;
  const auto upper = epilogue.row(row), lower = epilogue.row(row + both);
  auto* c = static_cast<typename Epilogue::Output*>(p.c) + row * p.n + column;
  if constexpr (Epilogue::kGated) {
    epilogue.early(sum.x, sum.y, upper, lower);
    store(epilogue, c, {epilogue.combine(sum.x, sum.z, upper)});
    if (both) store(epilogue, c + p.n, {epilogue.combine(sum.y, sum.w, lower)});
  } else {
    for (int side = 0; side < 2; ++side, c += 2, sum = {sum.z, sum.w}) {
      const float bias = epilogue.column(column + 2 * side);
      store(epilogue, c, {epilogue.finish(sum.x, upper, bias)});
      if (both) store(epilogue, c + p.n, {epilogue.finish(sum.y, lower, bias)});
    }
  }
}

template <class Tile>
__global__ void __launch_bounds__(32 * Tile::kWarps, 1)
    portable_kernel(const __grid_constant__ typename Tile::Params params) {
  extern __shared__ uint4 shared_memory[];
  const int parts = params.split.parts.value, warp = ptx::warp_index();
  const int team = params.split.parts.quotient(warp), part = warp - team * parts;
  auto* shared = reinterpret_cast<typename Tile::Shared*>(shared_memory) + team * parts;
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();

  int index = team * gridDim.x + blockIdx.x, stage = 0;
  Feed<Tile> feed{params, index, params.rows.pieces(params.split), part};
  feed.aim();
#pragma unroll 1
  for (auto& empty : shared[part].stages) {
    for (int u = 0; u < kUnits; ++u) feed.load(empty, u, feed.step());
  }
  for (; index < feed.pieces; index += gridDim.x * params.split.teams) {
    const Piece piece = Tile::piece(params, index);
    const typename Tile::Op::Epilogue epilogue(params.epilogue, Tile::Op::Activations::kSumScale,
                                               piece.expert);
    Sums<Tile> sums = {};
#pragma unroll 1
    for (uint32_t k = part * kStepK; k < params.p.k; k += parts * kStepK) {
      multiply(sums, piece.units, shared[part].stages[stage], feed);
      if (++stage == Tile::kStages) stage = 0;
    }

    // The sums change hands so that a warp stores runs of neighbouring columns.
    constexpr int kAtOnce = Tile::kGroupsAddedAtOnce;
#pragma unroll
    for (int first = 0; first < Tile::kGroups; first += kAtOnce) {
      ptx::bar_sync(team, 32 * parts);
      for (int i = 0; i < kAtOnce * kUnits; ++i) {
        shared[part].sums[i / kUnits][i % kUnits][lane()] = sums[first + i / kUnits][i % kUnits];
      }
      ptx::bar_sync(team, 32 * parts);
#pragma unroll 1
      for (int job = part; job < 4 * kAtOnce; job += parts) {
        const int g = job / 4, unit = lane() % 4, pair = lane() / 4 % 4;
        const int i = job % 4 + lane() / 16 * 4;
        float4 sum = {};
#pragma unroll 4
        for (int from = 0; from < parts; ++from) {
          const float4 v = shared[from].sums[g][unit][4 * i + pair];
          sum = {sum.x + v.x, sum.y + v.y, sum.z + v.z, sum.w + v.w};
        }
        finish<Tile>(params.p, epilogue, piece, sum, 8 * (first + g) + 2 * pair, unit, i);
      }
    }
  }
}

}  // namespace nvfp4::portable
