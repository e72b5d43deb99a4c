// The portable kernel's configs: how large its teams are, and what a call then costs.
#pragma once

#include <algorithm>

#include "core/config.h"
#include "portable/kernel.cuh"

namespace nvfp4::portable {

template <class Tile>
struct Schedule {
  static constexpr u32 kWarpBytes = sizeof(typename Tile::Shared);
  u32 most_warps, units, warps, parts;
  int64_t strips;
  double us = 1e30;

  // An SM's four schedulers or its slowest warp set the time. The constants are an H200's.
  Schedule(const Problem& p, const Gpu& gpu)
      : most_warps(std::min<u32>(Tile::kWarps, gpu.shared_bytes / kWarpBytes)),
        units((p.n / 128 * 16 + std::min(p.n % 128 / 2, 16)) / (2 - Tile::Epilogue::kGated)),
        strips(Tile::Order::strips(p, 8 * Tile::kGroups)) {
    const u32 steps = ceil_div(p.k, kStepK), g = Tile::kGroups;
    for (u32 w : {8, 12}) {
      if (w > most_warps) w = std::min(most_warps, 8u);
      for (u32 size = 1; size <= std::min(w, steps); ++size) {
        if (w % size) continue;
        const u32 teams = w / size * gpu.sms, across = Cut(strips, units, teams).across;
        const int64_t last = strips * across - 1;
        const double tokens = 0.14 * g, unit = 0.17 + 0.031 * g, meeting = 0.4;
        const double sm =
            (last / gpu.sms + 1) * (steps * (tokens + unit * units / across) + size * meeting) / 4;
        const double step = 1.9 * (tokens + unit * ceil_div(units, across));
        const double warp = (last / teams + 1) * (ceil_div(steps, size) * step + meeting);
        const double start = 2.2 + 0.05 * w + 0.54 * std::min(sm, 3.0);
        const double time = start + std::max(sm, warp) + 0.18 * std::min(sm, warp);
        if (time < us) us = time, warps = w, parts = size;
      }
    }
  }

  template <class... More>
  Plan plan(const typename Tile::Problem& p, const Gpu& gpu, More... more) const {
    require(strips * units < 1 << 30, "c must have under 2^30 tiles, but has ", strips * units);
    const u32 ctas = std::min<int>(strips * units, gpu.sms), teams = warps / parts * ctas;
    const u32 b1 = p.b1.row_stride_bytes, b2 = p.b2.row_stride_bytes;
    const typename Tile::Order order(p, 8 * Tile::kGroups, units, teams, more...);
    return make_plan(portable_kernel<Tile>,
                     {p, {b1, b2}, teams, Divisor(parts), order, Tile::Epilogue::params(p)}, ctas,
                     1, 32 * warps, most_warps * kWarpBytes);
  }
};

template <class Op, int kRows, class Order = Dense>
Config<typename Op::Problem> config(std::string_view name) {
  using Best = Schedule<Tile<Op, Order, kRows>>;
  return {name,
          [](auto& p, auto&) { return !((p.b1.row_stride_bytes | p.b2.row_stride_bytes) >> 32); },
          [](auto& p, auto& gpu) { return Best(p, gpu).us; },
          [](auto& p, auto& gpu) { return Best(p, gpu).plan(p, gpu); }};
}

}  // namespace nvfp4::portable
