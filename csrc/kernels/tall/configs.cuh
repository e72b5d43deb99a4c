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

// Each CTA costs an SM 1 KiB of shared memory more than it asks for.
template <class Tile>
int ctas_per_sm(const Gpu& gpu) {
  return std::min((gpu.shared_bytes + 1024) / (kSharedBytes<Tile> + 1024), +Tile::kMostCtasPerSm);
}

template <class Tile>
Plan plan_tiles(const typename Tile::Op::Problem& p, const Gpu& gpu, int /*variant*/) {
  typename Tile::Params params{p.a,     {p.b1, p.b2},       uint32_t(p.k),
                               nullptr, Tile::Order::of(p), Tile::output(p)};
  if constexpr (Tile::kRouted) params.sources = p.routing.sources;
  const int64_t ctas = std::min<int64_t>(Tile::Order::count(p), gpu.sms * ctas_per_sm<Tile>(gpu));
  return make_plan(tall_kernel<Tile>, params, ctas, 1, kThreads, kSharedBytes<Tile>);
}

// The octets that a tile multiplies, on average.
template <class Tile>
double likely_octets(const typename Tile::Op::Problem& p) {
  if constexpr (Tile::kRouted) {
    const double rows = double(p.likely_rows) / p.likely_runs(Tile::kRows);
    const double padding = std::min<double>(kGrainRows, Tile::kRows - rows) / 2;
    return std::max<double>(rows + padding, kGrainRows) / 8;
  }
  return ceil_div(std::min(p.m, +Tile::kRows), kGrainRows) * kGrainRows / 8;
}

// An SM's schedulers set the time, or the latency of each stage's loads, which is longer when they
// follow a routing. The constants are an H200's.
template <class Tile>
Estimate estimate(const typename Tile::Op::Problem& p, const Gpu& gpu) {
  if (Tile::Order::count(p) >= 1 << 30) return {};
  const int tiles = ceil_div(Tile::Order::likely_count(p), gpu.sms);  // Of the busiest SM.
  const double octets = likely_octets<Tile>(p), stages = ceil_div(p.k, kStageK);
  const double busy = tiles * (stages * (0.28 + 0.069 * octets) + 0.06 * octets);
  const double waiting =
      ceil_div(tiles, ctas_per_sm<Tile>(gpu)) * stages * (Tile::kRouted ? 1.7 : 0.6);
  return {3.0 + std::max(busy, waiting) + 0.25 * std::min(busy, waiting)};
}

// For tiles of up to kRows tokens.
template <class Op, int kRows>
Config<typename Op::Problem> config(std::string_view name) {
  using Tile = TileConfig<Op, kRows>;
  return {name, estimate<Tile>, plan_tiles<Tile>};
}

}  // namespace nvfp4::tall
