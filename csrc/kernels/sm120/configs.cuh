// The GeForce kernel's configs: how each turns a Problem into a launch, and its likely cost.
#pragma once

#include <algorithm>

#include "host/config.h"
#include "host/tensor_map.h"
#include "kernels/sm120/kernel.cuh"
#include "orders/dense_tiles.cuh"

namespace nvfp4::sm120 {

// As codes_map and scales_map, for this kernel's shorter stage.
inline OperandMaps operand_maps(const Operand& x, int rows, int scale_rows, int k, int batches,
                                int box_rows) {
  const int64_t block_row_bytes = int64_t{k / kScaleBlockK} * kScaleBlockBytes;
  return {encode_tensor_map(x.data, CU_TENSOR_MAP_DATA_TYPE_UINT8, 1, {k / 2, rows, batches},
                            {x.row_stride_bytes, x.batch_stride_bytes}, {kStageRowBytes, box_rows},
                            CU_TENSOR_MAP_SWIZZLE_64B),
          encode_tensor_map(x.scales, CU_TENSOR_MAP_DATA_TYPE_INT64, 8,
                            {block_row_bytes / 8, ceil_div(scale_rows, kScaleBlockRows), batches},
                            {block_row_bytes, x.scales_batch_stride_bytes},
                            {kStageScaleElements, 1}, CU_TENSOR_MAP_SWIZZLE_NONE)};
}

template <class Tile>
Plan plan_tiles(const typename Tile::Op::Problem& p, const Gpu& gpu, int /*variant*/) {
  int scale_rows = p.m;
  if constexpr (Tile::kRouted) scale_rows = p.most_runs(Tile::kRows) * kScaleBlockRows;
  const typename Tile::Params params{
      {operand_maps(p.b1, p.n, p.n, p.k, p.l, Tile::kColumns),
       operand_maps(p.b2, p.n, p.n, p.k, p.l, Tile::kColumns)},
      operand_maps(p.a, p.m, scale_rows, p.k, Tile::kRouted ? 1 : p.l, Tile::kRows),
      Tile::Order::of(p),
      uint32_t(ceil_div(p.k, kStageK)),
      Tile::output(p),
  };
  const int64_t ctas = std::min<int64_t>(Tile::Order::count(p), gpu.sms);
  return make_plan(dual_gemm_kernel<Tile>, params, ctas, 1, kThreads,
                   sizeof(typename Tile::Shared));
}

// A stage takes as long as the slower of its loads and its MMAs. The MMA's rate and the clock are
// an RTX 5090's, as published, and the rest is a guess. Like the portable kernel's estimate, this
// one leaves out the time that all configs alike spend reading the weights from memory.
template <class Tile>
Estimate estimate(const typename Tile::Op::Problem& p, const Gpu& gpu) {
  if (Tile::Order::count(p) > INT32_MAX) return {};
  constexpr double kCyclesPerMma = 4, kFillBytesPerCycle = 24, kCyclesPerUs = 2407, kLaunchUs = 3;
  constexpr int kFragments = kMmaWarps * 2 * Tile::kStrips * Tile::kOctets;
  constexpr double kBarrierCycles = 32;
  const double stage = kBarrierCycles + std::max(kStepsPerStage * kFragments * kCyclesPerMma,
                                                 sizeof(typename Tile::Stage) / kFillBytesPerCycle);
  const int64_t waves = (Tile::Order::likely_count(p) - 1) / gpu.sms + 1;
  return {kLaunchUs + waves * (ceil_div(p.k, kStageK) * stage + 8 * kFragments) / kCyclesPerUs};
}

// Named for its rows x columns of a gated c.
template <class Op, int kRows, int kColumns>
Config<typename Op::Problem> config(std::string_view name) {
  using Tile = TileConfig<Op, kRows, kColumns>;
  return {name, estimate<Tile>, plan_tiles<Tile>};
}

template <class Op>
Configs<typename Op::Problem> dense_configs() {
  return {config<Op, 32, 64>("32x64"), config<Op, 64, 64>("64x64"), config<Op, 128, 64>("128x64"),
          config<Op, 128, 128>("128x128")};
}

}  // namespace nvfp4::sm120
