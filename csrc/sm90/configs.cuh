// Hopper's tile configs: how each is launched, and the estimate that chooses among them.
#pragma once

#include <algorithm>

#include "core/config.h"
#include "sm90/kernel.cuh"

namespace nvfp4::sm90 {

template <class Tile>
int64_t count_pairs(const Problem& p) {
  return int64_t{ceil_div(p.m, Tile::kRows)} * ceil_div(p.n, Tile::kPairColumns) * p.l;
}

template <class Tile>
int64_t count_waves(const Problem& p, int sms) {
  return (count_pairs<Tile>(p) - 1) / (sms / kPairCtas) + 1;
}

template <class Tile>
int count_stages(const Problem& p) {
  return ceil_div(p.k, kStageK * Tile::kPartsOfK);
}

template <class Tile>
bool supports(const typename Tile::Op::Problem& p, const Gpu&) {
  return count_pairs<Tile>(p) * kPairCtas <= INT32_MAX;
}

template <class Tile>
Plan plan_tiles(const typename Tile::Op::Problem& p, const Gpu& gpu) {
  const auto weights = [&](const Operand& b) { return codes_map(p, b, p.n, Tile::kColumns); };
  const auto scales = [&](const Operand& b) {
    return scales_map(p, b, p.n, Tile::kWeightScaleBlocks);
  };
  // In one wave, all who need a byte read it at about the same time, so L2 need not keep it. On an
  // H200, sparing the rest of L2 lets the next launch start up to 0.4 us sooner.
  const bool one_wave = count_waves<Tile>(p, gpu.sms) == 1;
  const Params<typename Tile::Op> params{
      codes_map(p, p.a, p.m, Tile::kDecodedRows),
      scales_map(p, p.a, p.m, 1),
      {weights(p.b1), weights(p.b2)},
      {scales(p.b1), scales(p.b2)},
      output_map(p, kPanelColumns, Tile::kOutputRows, CU_TENSOR_MAP_SWIZZLE_64B),
      ceil_div(p.m, Tile::kRows),
      ceil_div(p.n, Tile::kPairColumns),
      count_stages<Tile>(p),
      one_wave ? ptx::CachePolicy::kEvictFirst : ptx::CachePolicy::kEvictNormal,
      Tile::Op::Epilogue::params(p),
  };
  return make_plan(dual_gemm_kernel<Tile>, params, count_pairs<Tile>(p) * kPairCtas, kPairCtas,
                   Tile::kThreads, sizeof(typename Tile::Shared));
}

// Waves, times a CTA's fixed cost plus its steps. A step takes the tensor cores' time, unless the
// rows that it decodes crowd them out. The constants are a fit to cycle counts on an H200.
template <class Tile>
double estimate_us(const typename Tile::Op::Problem& p, const Gpu& gpu) {
  constexpr double kTensor = 2 * Tile::kRows * Tile::kPanels;
  constexpr double kCrowded = 150 + 0.55 * kTensor + Tile::kDecodedRows + 2 * Tile::kColumns;
  constexpr double kFixed = 4000 + kTensor * (Tile::kSplitsK ? 4 : 2.5);
  const double steps = count_stages<Tile>(p) * kStepsPerStage;
  return count_waves<Tile>(p, gpu.sms) * (kFixed + steps * std::max(kTensor, kCrowded)) / 1800;
}

// Named for one CTA's rows x columns of C, with "/2" where the pair splits K.
template <class Op, int kRows, int kColumns, Pairing kPairing>
Config<typename Op::Problem> config(std::string_view name) {
  using Tile = TileConfig<Op, kRows, kColumns, kPairing>;
  return {name, supports<Tile>, estimate_us<Tile>, plan_tiles<Tile>};
}

}  // namespace nvfp4::sm90
