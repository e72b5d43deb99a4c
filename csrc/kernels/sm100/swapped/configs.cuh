// The configs of swapped tiles. Those that differ only in the height of their runs share a kernel.
#pragma once

#include "kernels/sm100/configs.cuh"
#include "kernels/sm100/swapped/loader.cuh"
#include "kernels/sm100/swapped/multiply.cuh"
#include "kernels/sm100/swapped/output.cuh"

namespace nvfp4::sm100 {

// What the host knows of a problem's runs.
struct RunCounts {
  int most, likely;
  double rows_each;  // The likely rows of one matrix of weights, which its runs share.
  int weights;       // The matrices that have any.

  RunCounts(const Problem& p, int height)
      : most(ceil_div(p.m, height)), likely(most), rows_each(p.m), weights(1) {}

  template <class Base>
  RunCounts(const Routed::Problem<Base>& p, int height)
      : most(p.most_runs(height)), likely(p.likely_runs(height)), weights(std::min(likely, p.l)) {
    rows_each = double(p.likely_rows) / weights;
  }
};

// What a CTA takes in for a stage, and the cycles of its MMAs at published B200 rates.
template <class Tile>
struct StageWork {
  int bytes;
  double mma_cycles = 0;

  explicit StageWork(int rows) {
    const int n = padded_run_rows(rows);
    bytes = Tile::kProducts * Tile::kWeightBytes + Tile::token_bytes(n);
    for (int start = 0; start < n; start += kMostMmaColumns) {
      const double columns = std::min(n - start, kMostMmaColumns);
      mma_cycles +=
          Tile::kProducts * kStepsPerStage * std::max(columns / 2, 31.5 + columns * 3 / 16);
    }
  }

  double cycles() const { return std::max(bytes / kFillBytesPerCycle, mma_cycles); }
};

// The experts' blocks of scales follow each other, so they count as those of one tall matrix.
inline CUtensorMap scale_lines_map(Problem p, const Operand& weights) {
  p.a = weights, p.m = p.l * ceil_div(p.n, kScaleBlockRows) * kScaleBlockRows;
  return gathered_scales_map(p);
}

template <class Tile, int kHeight>
Plan plan_swapped(const typename Tile::Op::Problem& p, const Gpu& gpu, int /*variant*/) {
  const RunCounts runs(p, kHeight);
  const int across = ceil_div(p.n, Tile::kWidth), pitch = run_scale_pitch(kHeight);
  const int pairs = std::min(runs.most * across, resident_pairs(gpu.sms));
  const bool read_once = runs.likely == runs.weights || runs.likely * across <= pairs;
  Problem tokens = p;
  tokens.l = 1, tokens.a.batch_stride_bytes = p.m * p.a.row_stride_bytes;
  tokens.a.scales_batch_stride_bytes = blocked_scale_bytes(runs.most * pitch, p.k);

  Params<Tile> params{
      codes_map(tokens, tokens.a, p.m, kTallBoxRows),
      codes_map(tokens, tokens.a, p.m, kShortBoxRows),
      scales_map(tokens, tokens.a, runs.most * pitch, 1),
      {},
      {},
      {{}, Divisor(across), uint32_t(pitch)},
      ceil_div(p.k, kStageK),
      read_once ? ptx::CachePolicy::kEvictFirst : ptx::CachePolicy::kEvictNormal,
      static_cast<typename Tile::Op::Epilogue::Output*>(p.c),
      p.n,
      Tile::Op::Epilogue::params(p),
  };
  for (int i = 0; i < Tile::kMatrices; ++i) {
    const Operand& b = i ? p.b2 : p.b1;
    params.b[i] = codes_map(p, b, p.n, Tile::kInterleaves ? kHalfWarp : ptx::kTmemLanes);
    params.sfb[i] = Tile::kInterleaves ? scale_lines_map(p, b) : scales_map(p, b, p.n, 1);
  }
  if constexpr (kHasOrder<typename Tile::Op, Dense>) {
    params.order.runs = {p.m};
  } else {
    params.order.runs = {p.routing};
  }
  return make_plan(dual_gemm_kernel<Tile>, params, kPairCtas * pairs, kPairCtas, kThreads,
                   sizeof(typename Tile::Shared));
}

// The busiest pair has one of the longest runs, and then average ones.
template <class Tile, int kHeight>
Estimate estimate_swapped(const typename Tile::Op::Problem& p, const Gpu& gpu) {
  const RunCounts runs(p, kHeight);
  const int64_t across = ceil_div(p.n, Tile::kWidth);
  const int64_t pitch = run_scale_pitch(kHeight), weight_rows = p.l * across * Tile::kWidth;
  if (std::max({runs.most * across, runs.most * pitch, weight_rows}) > INT32_MAX / 2) return {};
  if (kHasOrder<typename Tile::Op, Dense> && runs.most > 1) return {};
  const auto tile = [&](double mean) {
    const int rows = std::clamp<double>(std::ceil(mean), 1, kHeight);
    const double outputs = rows * Tile::kWidth / kPairCtas;
    return ceil_div(p.k, kStageK) * StageWork<Tile>(rows).cycles() + outputs * 3 / 2 / 16;
  };
  const int64_t waves = (runs.likely * across - 1) / resident_pairs(gpu.sms) + 1;
  const double average = runs.rows_each * runs.weights / runs.likely;
  return {kLaunchUs + (tile(runs.rows_each) + (waves - 1) * tile(average)) / kCyclesPerUs};
}

// For runs of up to kHeight tokens, by kWidth columns of c. TMEM has 384 columns for the sums.
template <class Op, int kHeight, int kWidth>
using SwappedTileFor =
    SwappedTile<Op, kWidth*(Op::Epilogue::kGated ? 2 : 1) / kMmaRows, std::max(kHeight, 192)>;

template <class Op, int kHeight, int kWidth>
Config<typename Op::Problem> swapped_config(std::string_view name) {
  using Tile = SwappedTileFor<Op, kHeight, kWidth>;
  static_assert(kWidth == Tile::kWidth);
  return {name, estimate_swapped<Tile, kHeight>, plan_swapped<Tile, kHeight>};
}

}  // namespace nvfp4::sm100
