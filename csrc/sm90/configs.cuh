// Hopper's configs: how each is launched, and the estimate that chooses among them.
#pragma once

#include <chrono>
#include <cmath>
#include <cstddef>

#include "core/config.h"
#include "sm90/kernel.cuh"

namespace nvfp4::sm90 {

// How a call's tiles are dealt out, and the cycles that this should take.
struct Deal {
  int64_t workers, shared_tiles;
  double cycles;
  int64_t kept_grains = 0;  // Of each shared tile, for the worker that finishes it.
};

// The constants are a least-squares fit to times on an H200, which it meets to about 3%.
template <class Tile>
Deal best_deal(const Problem& p, int64_t tiles, const Gpu& gpu) {
  // Half a stage. A running wgmma leaves about half of the issue slots to the decode.
  constexpr double kTensor = 4 * Tile::kRows * Tile::kPanels, kMemory = 250 * Tile::kPanels;
  constexpr double kIssue = (Tile::kSharesA ? 100 : 17) + 0.49 * kTensor + 156 * Tile::kPanels +
                            112 * ceil_div(Tile::kDecodedRows, 32);
  constexpr double kHalf = std::max({0.99 * kTensor, kMemory, kIssue});
  constexpr double kGrain = Tile::kGrain * kHalf, kOutput = 100 + 1.36 * kTensor;
  constexpr double kCollect = 270 + kTensor;

  const int64_t resident = std::max(gpu.sms / Tile::kCtas, 1), waves = (tiles - 1) / resident + 1;
  const int64_t grains = ceil_div(p.k, kHalfK * Tile::kGrain);
  if (Tile::kSplitsK) return {tiles, 0, waves * (2720 + (grains + 1) / 2 * kGrain + 2 * kTensor)};

  Deal best{std::min(tiles, resident), 0, 3010 + waves * (ceil_div(p.k, kHalfK) * kHalf + kOutput)};
  const auto consider = [&](int64_t workers) {
    const int64_t shared = tiles < workers ? tiles : workers + tiles % workers;
    const bool ragged = workers % shared;  // Then a range holds parts of two tiles.
    const int64_t kept = !ragged, dealt = grains - kept;
    if (workers * shared * dealt > INT32_MAX || dealt >= 31 * (shared * dealt / workers)) return;
    const double cycles = 3130 + ((tiles * dealt - 1) / workers + 1 + kept) * kGrain +
                          waves * kOutput + (ragged ? 3.3 : 0.7) * kTensor +
                          kCollect * std::max<int64_t>((workers - 1) / shared, 1);
    if (cycles < best.cycles) best = {workers, shared, cycles, kept};
  };
  if constexpr (Tile::kSharesTiles) {
    const int64_t parts =
        std::min<int64_t>(resident / tiles, std::sqrt(grains * kGrain / kCollect));
    if (parts > 1) consider(tiles * parts);
    consider(resident);
  }
  return best;
}

template <class Tile>
double estimate_us(const typename Tile::Op::Problem& p, const Gpu& gpu) {
  constexpr double kCyclesPerUs = 1750, kWeightsPerUs = 7.6e6;
  const double multiplying = best_deal<Tile>(p, Tile::Order::count(p), gpu).cycles / kCyclesPerUs;
  const double reading = 1.0 * Tile::kProducts * p.n * p.k / kWeightsPerUs;
  // The first loads wait for memory, the longer for a low tile, which has asked for more.
  const double waiting = (Tile::kRows > 32 ? 0.22 : 0.47) * std::min(reading, 8.0);
  return 2.1 + waiting + multiplying * Tile::Source::slowdown(Tile::kPanels);
}

template <class Tile>
Plan plan_deal(const typename Tile::Op::Problem& p, Deal deal) {
  using ptx::CachePolicy;
  constexpr auto kSwizzle =
      Tile::kTrayColumns == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  const Operand weights[] = {p.b1, p.b2};
  // What all its readers want at about the same time, L2 need not keep.
  const bool in_step = deal.workers == Tile::Order::count(p) && !deal.shared_tiles;
  const uint32_t shared = deal.shared_tiles, halves = ceil_div(p.k, kHalfK),
                 grains = ceil_div(halves, Tile::kGrain) - deal.kept_grains;
  const uint64_t now = std::chrono::steady_clock::now().time_since_epoch().count();
  const Params<Tile> params{
      Tile::WeightStage::maps(p, weights, p.n),
      Tile::kHasTrays ? output_map(p, Tile::kTrayColumns, Tile::kTrayRows, kSwizzle)
                      : CUtensorMap{},
      in_step || p.m <= Tile::kRows ? CachePolicy::kEvictFirst : CachePolicy::kEvictNormal,
      in_step ? CachePolicy::kEvictFirst : CachePolicy::kEvictNormal,
      Tile::Order::of(p),
      {shared, shared * grains, halves, Divisor(deal.workers), Divisor(grains)},
      Tile::Source::params(p),
      static_cast<typename Tile::Output*>(p.c),
      p.n,
      nullptr,
      (2 * now + 1) * 0x9E3779B97F4A7C15,  // Never zero, and like no other data.
      Tile::Epilogue::params(p),
  };
  const int64_t ctas = deal.workers * Tile::kCtas;
  Plan plan = make_plan(dual_gemm_kernel<Tile>, params, ctas, Tile::kCtas, Tile::kThreads,
                        sizeof(typename Tile::Shared));
  if (deal.shared_tiles) plan.workspace_bytes = ctas * Tile::kConsumers * sizeof(Parcel<Tile>);
  plan.workspace_offset = offsetof(Params<Tile>, workspace);
  return plan;
}

// Named for one CTA's rows x columns of a gated C, with "/2" where a pair splits K.
// Without kMayShare there is less code to fetch before the first load.
template <class Op, int kRows, int kColumns, Pairing kPairing, bool kMayShare = true>
Config<typename Op::Problem> config(std::string_view name) {
  using Tile = TileConfig<Op, kRows, kColumns, kPairing, kMayShare>;
  using P = typename Op::Problem;
  return {
      name,
      [](const P& p, const Gpu&) {
        return Tile::Order::count(p) < 1 << 30 && Tile::Source::supports(p);
      },
      estimate_us<Tile>,
      [](const P& p, const Gpu& gpu) {
        return plan_deal<Tile>(p, best_deal<Tile>(p, Tile::Order::count(p), gpu));
      },
  };
}

}  // namespace nvfp4::sm90
