// The Blackwell tile configs: how each turns a Problem into a launch, and its likely cost.
#pragma once

#include <algorithm>

#include "core/config.h"
#include "sm100/kernel.cuh"

namespace nvfp4::sm100 {

// One CTA fills an SM, so more pairs than this would only queue. These loop instead.
inline int resident_pairs(int sms) { return std::max(sms / kPairCtas, 1); }

template <class Tile>
bool supports(const typename Tile::Op::Problem& p, const Gpu&) {
  return count_tiles(p, Tile::kColumns) <= INT32_MAX;
}

template <class Tile>
Plan plan_tiles(const typename Tile::Op::Problem& p, const Gpu& gpu) {
  const TileOrder order = TileOrder::of(p, Tile::kColumns);
  const uint32_t pairs = std::min<uint32_t>(order.tiles, resident_pairs(gpu.sms));
  // In a single wave, everything that needs a weight reads it at about the same time.
  const bool one_wave = pairs == order.tiles;
  const Params<Tile> params{
      codes_map(p, p.a, p.m, kCtaRows),
      codes_map(p, p.b1, p.n, Tile::kCtaWeightRows),
      codes_map(p, p.b2, p.n, Tile::kCtaWeightRows),
      scales_map(p, p.a, p.m, 1),
      scales_map(p, p.b1, p.n, 1),
      scales_map(p, p.b2, p.n, 1),
      order,
      ceil_div(p.k, kStageK),
      one_wave ? ptx::CachePolicy::kEvictFirst : ptx::CachePolicy::kEvictNormal,
      static_cast<uint16_t*>(p.c),
      p.m,
      p.n,
      p.n % kRun == 0 && reinterpret_cast<uintptr_t>(p.c) % (kRun * sizeof(uint16_t)) == 0,
      Tile::Op::Epilogue::params(p),
  };
  return make_plan(dual_gemm_kernel<Tile>, params, kPairCtas * pairs, kPairCtas, kThreads,
                   sizeof(typename Tile::Shared));
}

// A stage takes as long as the slower of its loads and its MMAs, at published B200 rates.
template <class Tile>
double estimate_us(const typename Tile::Op::Problem& p, const Gpu& gpu) {
  constexpr double kFillBytesPerCycle = 58, kCyclesPerUs = 1965;
  const double stage =
      std::max(sizeof(typename Tile::Stage) / kFillBytesPerCycle, 2.0 * Tile::kProductCycles);
  const int64_t waves = (count_tiles(p, Tile::kColumns) - 1) / resident_pairs(gpu.sms) + 1;
  return waves * (ceil_div(p.k, kStageK) * stage + Tile::kSiluCycles) / kCyclesPerUs;
}

template <class Op, int kColumns>
Config<typename Op::Problem> config(std::string_view name) {
  using Tile = TileConfig<Op, kColumns>;
  return {name, supports<Tile>, estimate_us<Tile>, plan_tiles<Tile>};
}

}  // namespace nvfp4::sm100
