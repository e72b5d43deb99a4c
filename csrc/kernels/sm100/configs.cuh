// The Blackwell tile configs: how each turns a Problem into a launch, and its likely cost.
#pragma once

#include <algorithm>

#include "host/config.h"
#include "kernels/sm100/kernel.cuh"

namespace nvfp4::sm100 {

// One CTA fills an SM, so more pairs than this would only queue. These loop instead.
inline int resident_pairs(int sms) { return std::max(sms / kPairCtas, 1); }

// Gathering uses up the coordinate of the batch, and the one that would find the last row.
inline CUtensorMap gathered_codes_map(const Problem& p, int box_blocks) {
  const int64_t row_bytes = p.a.row_stride_bytes;
  return encode_tensor_map(
      p.a.data, CU_TENSOR_MAP_DATA_TYPE_UINT8, 1, {p.k / 2, kScaleBlockRows, p.m / kScaleBlockRows},
      {row_bytes, row_bytes * kScaleBlockRows}, {kStageRowBytes, 24 / box_blocks, box_blocks},
      CU_TENSOR_MAP_SWIZZLE_128B);
}

inline CUtensorMap gathered_scales_map(const Problem& p) {
  const int steps = p.k / kScaleBlockK;
  return encode_tensor_map(p.a.scales, CU_TENSOR_MAP_DATA_TYPE_INT64, 8,
                           {kScaleBlockBytes / 8, steps, p.m / kScaleBlockRows},
                           {kScaleBlockBytes, int64_t{steps} * kScaleBlockBytes},
                           {16, kStepsPerStage}, CU_TENSOR_MAP_SWIZZLE_NONE);
}

template <class Tile>
Plan plan_tiles(const typename Tile::Op::Problem& p, const Gpu& gpu, int /*variant*/) {
  const auto order = TileOrder<Tile>::of(p);
  const uint32_t pairs = std::min<uint32_t>(order.tiles, resident_pairs(gpu.sms));
  // In a single wave, everything that needs a weight reads it at about the same time.
  const bool one_wave = pairs == order.tiles;
  Params<Tile> params{
      {Tile::kGathers ? gathered_codes_map(p, 1) : codes_map(p, p.a, p.m, ptx::kTmemLanes)},
      codes_map(p, p.b1, p.n, Tile::kCtaWeightRows),
      codes_map(p, p.b2, p.n, Tile::kCtaWeightRows),
      Tile::kGathers ? gathered_scales_map(p) : scales_map(p, p.a, p.m, 1),
      scales_map(p, p.b1, p.n, 1),
      scales_map(p, p.b2, p.n, 1),
      output_map(p, kStripColumns, 8, CU_TENSOR_MAP_SWIZZLE_128B),
      order,
      ceil_div(p.k, kStageK),
      one_wave ? ptx::CachePolicy::kEvictFirst : ptx::CachePolicy::kEvictNormal,
      p.m,
      p.n,
      Tile::Op::Epilogue::params(p),
  };
  if constexpr (Tile::kGathers) params.a[1] = gathered_codes_map(p, 3);
  return make_plan(dual_gemm_kernel<Tile>, params, kPairCtas * pairs, kPairCtas, kThreads,
                   sizeof(typename Tile::Shared));
}

inline constexpr double kFillBytesPerCycle = 58, kCyclesPerUs = 1965, kLaunchUs = 4.3;

// A stage takes as long as the slower of its loads and its MMAs, at published B200 rates. Configs
// that differ only in their lead tie, and the first that is listed wins.
template <class Tile>
Estimate estimate(const typename Tile::Op::Problem& p, const Gpu& gpu) {
  const int64_t tiles = TileOrder<Tile>::count(p);
  if (tiles > INT32_MAX || (Tile::kGathers && (p.l > 1 || p.m % kScaleBlockRows))) return {};
  const double stage = std::max((Tile::kGateBytes + Tile::kUpBytes) / kFillBytesPerCycle,
                                2.0 * Tile::kProductCycles);
  const int64_t waves = (tiles - 1) / resident_pairs(gpu.sms) + 1;
  return {kLaunchUs + waves * (ceil_div(p.k, kStageK) * stage + Tile::kSiluCycles) / kCyclesPerUs};
}

template <class Op, int kRows, int kColumns, int kLead>
Config<typename Op::Problem> config(std::string_view name) {
  using Tile = TileConfig<Op, kRows, kColumns, kLead>;
  return {name, estimate<Tile>, plan_tiles<Tile>};
}

}  // namespace nvfp4::sm100
