// What a call of the portable kernel should cost, and so how its warps form teams.
#pragma once

#include <algorithm>
#include <numeric>

#include "host/config.h"
#include "kernels/portable/tile.cuh"

namespace nvfp4::portable {

// In microseconds on an H200. benchmarks/fit/portable.py fits them.
namespace cost {
inline constexpr double kStart = 3.0, kStartOneRound = 2.7;
inline constexpr double kTokens = 0.029, kUnit = 0.059, kUnitByOctet = 0.006, kSum = 0.0094;
inline constexpr double kFewWarps = 1.14, kStage = 0.17, kAlone = 5.9, kTile = 0.13;
}  // namespace cost

// A config's variant. A narrow N gets one team of all the warps, and a wide N or a short K many.
struct Teams {
  u32 warps, team_warps;
  bool one_round;

  int variant() const { return warps << 6 | team_warps << 1 | one_round; }
  static Teams of(u32 variant) { return {variant >> 6, variant >> 1 & 31, bool(variant & 1)}; }
};

template <class Tile>
struct Work {
  static constexpr u32 kBufferBytes = sizeof(typename Tile::Buffers);
  static constexpr u32 kUnitBytes = sizeof(typename Tile::UnitSums);
  u32 shared_bytes;
  int64_t runs;
  u32 units, stages, ctas;

  Work(const typename Tile::Op::Problem& p, const Gpu& gpu)
      : shared_bytes(gpu.shared_bytes),
        runs(Tile::Order::runs(p, 8 * Tile::kOctets)),
        units((p.n / 128 * 16 + std::min(p.n % 128 / 2, 16)) / (2 - Tile::Epilogue::kGated)),
        stages(ceil_div(p.k, kStageK)),
        ctas(std::min<int64_t>(runs * units, gpu.sms)) {
    // An SM with a unit less would only take memory's bandwidth from the slowest.
    if (runs == 1) ctas = ceil_div(units, ceil_div(units, ctas));
  }

  Sizes sizes(Teams t) const {
    const u32 room = (shared_bytes / t.warps - kBufferBytes) / kUnitBytes;
    return {units, room, t.warps / t.team_warps * ctas};
  }

  // An SM's busiest scheduler or its slowest warp sets the time.
  double microseconds(Teams t) const {
    using namespace cost;
    const Sizes all = sizes(t);
    const u32 across = Cut(runs, all).across, octets = Tile::kOctets;
    const u32 size = t.team_warps, spread = std::gcd(size, 4);
    const int64_t last = runs * across - 1;
    if (t.one_round && (runs > 1 || last >= all.teams)) return INFINITY;
    const double tokens = kTokens * octets, unit = kUnit + kUnitByOctet * octets;
    const double mean = double(units) / across;
    const double tile = ceil_div(stages, spread) * spread * (tokens + unit * mean);
    const double sm =
        (last / ctas + 1) * (tile + kSum * size * mean * octets) * (1 + kFewWarps / t.warps);
    const double stage = kStage + kAlone * (tokens + unit * ceil_div(units, across));
    const double warp = (last / all.teams + 1) * (ceil_div(stages, size) * stage + kTile);
    return (t.one_round ? kStartOneRound : kStart) + std::cbrt(sm * sm * sm + warp * warp * warp);
  }

  Estimate best_teams() const {
    constexpr int kNamedBarriers = 16;
    Estimate best;
    for (u32 warps = 4; warps <= Tile::kMostWarps; warps += 4) {
      if (warps * (kBufferBytes + kUnitBytes) > shared_bytes) break;
      for (u32 size = ceil_div(warps, kNamedBarriers); size <= std::min(warps, stages); ++size) {
        const Teams teams{warps, size, Tile::Order::kOneRound};
        const double us = warps % size ? INFINITY : microseconds(teams);
        if (us < best.us) best = {us, teams.variant()};
      }
    }
    return best;
  }
};

}  // namespace nvfp4::portable
