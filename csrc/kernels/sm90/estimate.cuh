// What a call should cost on Hopper, and so how its tiles are dealt out.
#pragma once

#include "host/config.h"
#include "kernels/sm90/tile.cuh"

namespace nvfp4::sm90 {

// How a call's tiles are dealt out, and the cycles that this should take.
struct Deal {
  int64_t workers, shared_tiles;
  double cycles;
  int64_t kept_grains = 0;  // Of each shared tile, for the worker that finishes it.
};

// The constants of this file are a least-squares fit to times on an H200, which it meets to about
// 3%.
inline constexpr double kCyclesPerUs = 1750;

// A running wgmma leaves about half of the issue slots to the decode.
template <class Tile>
constexpr double cycles_of_half_a_stage() {
  constexpr double kTensor = 4 * Tile::kRows * Tile::kPanels, kMemory = 250 * Tile::kPanels;
  constexpr double kIssue = (Tile::kSharesA ? 100 : 17) + 0.49 * kTensor + 156 * Tile::kPanels +
                            112 * ceil_div(Tile::kDecodedRows, 32);
  return std::max({0.99 * kTensor, kMemory, kIssue});
}

template <class Tile>
Deal best_deal(const Problem& p, int64_t tiles, const Gpu& gpu,
               double half = cycles_of_half_a_stage<Tile>()) {
  constexpr double kSize = 4 * Tile::kRows * Tile::kPanels;
  constexpr double kOutput = 100 + 1.36 * kSize, kCollect = 270 + kSize;
  const double grain = Tile::kGrain * half;

  const int64_t resident = std::max(gpu.sms / Tile::kCtas, 1), waves = (tiles - 1) / resident + 1;
  const int64_t grains = ceil_div(p.k, kHalfK * Tile::kGrain);
  if (Tile::kSplitsK) return {tiles, 0, waves * (2720 + (grains + 1) / 2 * grain + 2 * kSize)};

  Deal best{std::min(tiles, resident), 0, 3010 + waves * (ceil_div(p.k, kHalfK) * half + kOutput)};
  const auto consider = [&](int64_t workers) {
    const int64_t shared = tiles < workers ? tiles : workers + tiles % workers;
    const bool ragged = workers % shared;  // Then a range holds parts of two tiles.
    const int64_t kept = !ragged, dealt = grains - kept;
    if (workers * shared * dealt > INT32_MAX || dealt >= 31 * (shared * dealt / workers)) return;
    const double cycles = 3130 + ((tiles * dealt - 1) / workers + 1 + kept) * grain +
                          waves * kOutput + (ragged ? 3.3 : 0.7) * kSize +
                          kCollect * std::max<int64_t>((workers - 1) / shared, 1);
    if (cycles < best.cycles) best = {workers, shared, cycles, kept};
  };
  if constexpr (Tile::kSharesTiles) {
    const int64_t parts = std::min<int64_t>(resident / tiles, std::sqrt(grains * grain / kCollect));
    if (parts > 1) consider(tiles * parts);
    consider(resident);
  }
  return best;
}

template <class Tile>
Estimate estimate(const typename Tile::Op::Problem& p, const Gpu& gpu) {
  if (Tile::Order::count(p) >= 1 << 30) return {};
  constexpr double kWeightsPerUs = 7.6e6;
  const double multiplying =
      best_deal<Tile>(p, Tile::Order::likely_count(p), gpu).cycles / kCyclesPerUs;
  const double reading = 1.0 * Tile::kProducts * p.n * p.k / kWeightsPerUs;
  // The first loads wait for memory, the longer for a low tile, which has asked for more.
  const double waiting = (Tile::kRows > 32 ? 0.22 : 0.47) * std::min(reading, 8.0);
  return {2.1 + waiting + multiplying * Tile::TokenFeed::slowdown(Tile::kPanels)};
}

}  // namespace nvfp4::sm90
