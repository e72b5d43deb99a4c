// The portable kernel's configs: how a call is split among teams, and what that costs.
#pragma once

#include <algorithm>

#include "core/config.h"
#include "portable/kernel.cuh"

namespace nvfp4::portable {

template <class Tile>
int count_warps(const Gpu& gpu) {
  return std::min<int>(Tile::kWarps, gpu.shared_bytes / sizeof(typename Tile::Shared));
}

// As few rounds of pieces as can be, and those full. The times are a fit to an H200's.
template <class Tile>
struct Schedule {
  int parts, down, across, units;
  int64_t pieces;
  double us;

  Schedule(const Problem& p, const Gpu& gpu, int parts)
      : parts(parts), down(Tile::Rows::down(p, Tile::kRows)) {
    units = (p.n / 128 * 16 + std::min(p.n % 128 / 2, 16)) / (Tile::Op::Epilogue::kGated ? 1 : 2);
    const int64_t strips = int64_t{down} * Tile::Rows::groups(p, Tile::kRows);
    const int64_t teams = count_warps<Tile>(gpu) / parts * gpu.sms;
    const int64_t rounds = (strips * ceil_div(units, kUnits) - 1) / teams + 1;
    across = std::min<int64_t>(rounds * teams / strips, units);
    pieces = strips * across;

    const int steps = ceil_div(p.k, kStepK);
    const double step = 0.05 * Tile::kGroups + (0.1 + 0.03 * Tile::kGroups) * units / across;
    const double meeting = 0.2 * Tile::kGroups;
    const double sm = ((pieces - 1) / gpu.sms + 1) * (steps * step + parts * meeting) / 4;
    const double warp = rounds * (ceil_div(steps, parts) * step + meeting);
    us = 4.3 + std::max(sm, 2 * warp);
  }

  static Schedule best(const Problem& p, const Gpu& gpu) {
    Schedule best(p, gpu, 1);
    const int warps = count_warps<Tile>(gpu);
    for (int parts = 2; parts <= std::min(warps, ceil_div(p.k, kStepK)); ++parts) {
      if (warps % parts) continue;
      if (const Schedule other(p, gpu, parts); other.us <= best.us) best = other;
    }
    return best;
  }

  Plan plan(const typename Tile::Op::Problem& p, const Gpu& gpu) const {
    require(pieces < 1 << 30, "c must have under 2^30 tiles, but has ", pieces);
    const int warps = count_warps<Tile>(gpu);
    const Split split{warps / parts,   int(pieces),    Divisor(parts), Divisor(down),
                      Divisor(across), units / across, units % across};
    const typename Tile::Params params{p, split, typename Tile::Rows(p),
                                       Tile::Op::Epilogue::params(p)};
    return make_plan(portable_kernel<Tile>, params, std::min(split.pieces, gpu.sms), 1, 32 * warps,
                     warps * sizeof(typename Tile::Shared));
  }
};

template <class Op, int kRows, class Rows = Dense>
Config<typename Op::Problem> config(std::string_view name) {
  using P = typename Op::Problem;
  constexpr auto best = Schedule<Tile<Op, Rows, kRows>>::best;
  return {name,
          [](const P& p, const Gpu&) {
            return !((p.b1.row_stride_bytes | p.b2.row_stride_bytes) >> 32);
          },
          [](const P& p, const Gpu& gpu) { return best(p, gpu).us; },
          [](const P& p, const Gpu& gpu) { return best(p, gpu).plan(p, gpu); }};
}

}  // namespace nvfp4::portable
