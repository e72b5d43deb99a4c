// The tall kernel's configs: how each turns a Problem into a launch, and its likely cost.
#pragma once

#include <algorithm>

#include "host/config.h"
#include "kernels/tall/kernel.cuh"
#include "orders/dense_tiles.cuh"
#include "orders/routed_tiles.cuh"

namespace nvfp4::tall {

template <class Tile>
inline constexpr int kSharedBytes = 2 * sizeof(typename Tile::TokenStage);

template <class Tile>
Plan plan_tiles(const typename Tile::Op::Problem& p, const Gpu& gpu, int /*variant*/) {
  typename Tile::Params params{p.a,     {p.b1, p.b2},       uint32_t(p.k),
                               nullptr, Tile::Order::of(p), Tile::output(p)};
  if constexpr (Tile::kRouted) params.sources = p.routing.sources;
  const int64_t ctas = std::min<int64_t>(Tile::Order::count(p), gpu.sms * Tile::kCtasPerSm);
  return make_plan(tall_kernel<Tile>, params, ctas, 1, Tile::kThreads, kSharedBytes<Tile>);
}

// The octets that a tile multiplies, on average.
template <class Tile>
double likely_octets(const typename Tile::Op::Problem& p) {
  if constexpr (Tile::kRouted) {
    const double rows = double(p.likely_rows) / p.likely_runs(Tile::kRows) + kGrainRows / 2;
    return std::clamp<double>(rows, kGrainRows, Tile::kRows) / 8;
  }
  return ceil_div(std::min(p.m, +Tile::kRows), kGrainRows) * kGrainRows / 8;
}

// An SM's schedulers set the time, or the latency of each stage's loads. The constants are an
// H200's.
template <class Tile>
Estimate estimate(const typename Tile::Op::Problem& p, const Gpu& gpu) {
  if (Tile::Order::count(p) >= 1 << 30) return {};
  const int64_t tiles = (Tile::Order::likely_count(p) - 1) / gpu.sms + 1;  // Of the busiest SM.
  const double octets = likely_octets<Tile>(p), stages = ceil_div(p.k, kStageK);
  const double warp = stages * (0.2 + 0.05 * octets) + 0.06 * octets;
  const double busy = tiles * Tile::kWarps / 4 * warp;
  const double waiting = ceil_div(tiles, Tile::kCtasPerSm) * stages * 0.7;
  return {3.0 + std::cbrt(busy * busy * busy + waiting * waiting * waiting)};
}

// Named for its rows x columns of a gated c.
template <class Op, int kRows, int kColumns>
Config<typename Op::Problem> config(std::string_view name) {
  using Tile = TileConfig<Op, kRows, kColumns>;
  return {name, estimate<Tile>, plan_tiles<Tile>};
}

}  // namespace nvfp4::tall
