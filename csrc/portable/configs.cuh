// The portable kernel's configs: how large its teams are, and what a call then costs.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/config.h"
#include "portable/kernel.cuh"

namespace nvfp4::portable {

// The number of warps and the size of their teams that should be fastest, if any will do.
template <class Tile>
struct Schedule {
  static constexpr u32 kStageBytes = sizeof(typename Tile::Stage),
                       kUnitBytes = sizeof(typename Tile::UnitSums);
  Gpu gpu;
  int64_t strips;
  u32 units, steps, ctas, warps = 0, parts;
  double us = 1e30;

  Schedule(const Problem& p, const Gpu& gpu)
      : gpu(gpu),
        strips(Tile::Order::strips(p, 8 * Tile::kGroups)),
        units((p.n / 128 * 16 + std::min(p.n % 128 / 2, 16)) / (2 - Tile::Epilogue::kGated)),
        steps(ceil_div(p.k, kStepK)),
        ctas(std::min<int64_t>(strips * units, gpu.sms)) {
    if (Tile::Order::kOneRound && strips > 1) return;
    // An SM with a unit less would only take memory's bandwidth from the slowest.
    if (strips == 1) ctas = ceil_div(units, ceil_div(units, ctas));
    for (u32 w = 4; w <= Tile::kWarps; w += 4) {
      for (u32 size = ceil_div(w, 16); size <= std::min(w, steps); ++size) {  // 16 named barriers.
        if (w % size || w * (kStageBytes + kUnitBytes) > gpu.shared_bytes) continue;
        const double time = estimate(w, size);
        if (time < us) us = time, warps = w, parts = size;
      }
    }
  }

  Sizes sizes(u32 warps, u32 parts) const {
    return {units, (gpu.shared_bytes / warps - kStageBytes) / kUnitBytes, warps / parts * ctas};
  }

  // An SM's busiest scheduler or its slowest warp sets the time. The constants are an H200's.
  double estimate(u32 w, u32 size) const {
    const Sizes all = sizes(w, size);
    const u32 across = Cut(strips, all).across, g = Tile::kGroups, spread = std::gcd(size, 4);
    const int64_t last = strips * across - 1;
    if (Tile::Order::kOneRound && last >= all.teams) return 1e30;
    const double tokens = 0.029 * g, unit = 0.059 + 0.006 * g, mean = double(units) / across;
    const double piece = ceil_div(steps, spread) * spread * (tokens + unit * mean);
    const double sm = (last / ctas + 1) * (piece + 0.0094 * size * mean * g) * (1 + 1.14 / w);
    const double step = 0.17 + 5.9 * (tokens + unit * ceil_div(units, across));
    const double warp = (last / all.teams + 1) * (ceil_div(steps, size) * step + 0.13);
    return (Tile::Order::kOneRound ? 2.7 : 3.0) + std::cbrt(sm * sm * sm + warp * warp * warp);
  }

  template <class... More>
  Plan plan(const typename Tile::Problem& p, More... more) const {
    require(strips * units < 1 << 30, "c must have under 2^30 tiles, but has ", strips * units);
    const Sizes all = sizes(warps, parts);
    const typename Tile::Params params{
        p,
        {u32(p.b1.row_stride_bytes), u32(p.b2.row_stride_bytes)},
        uint16_t(parts),
        uint16_t(ceil_div(1 << 15, parts)),
        {p, 8 * Tile::kGroups, all, more...},
        all.teams,
        all.room,
        Tile::Epilogue::params(p),
    };
    return make_plan(portable_kernel<Tile>, params, ctas, 1, 32 * warps, gpu.shared_bytes);
  }
};

// The feed has 32 bits for a stride, and for a place among the scales.
template <class P>
bool supports(const P& p, const Gpu&) {
  return !((p.b1.row_stride_bytes | p.b2.row_stride_bytes | (p.n / 128 + 1ll) * p.k) >> 32);
}

// Calls use(schedule), with the order Single in place of Dense where that was measured to gain.
template <class Op, int kRows, class Order, class Use>
auto with_schedule(const Problem& p, const Gpu& gpu, Use use) {
  if constexpr (NVFP4_ARCH == 90 && Op::Activations::kPacked && kRows <= 16) {
    static_assert(std::is_same_v<Order, Dense>);
    const Schedule<Tile<Op, Single, kRows>> single(p, gpu);
    if (single.warps) return use(single);
  }
  return use(Schedule<Tile<Op, Order, kRows>>(p, gpu));
}

template <class Op, int kRows, class Order = Dense>
Config<typename Op::Problem> config(std::string_view name) {
  return {
      name,
      supports,
      [](auto& p, auto& gpu) {
        return with_schedule<Op, kRows, Order>(p, gpu, [](auto best) { return best.us; });
      },
      [](auto& p, auto& gpu) {
        return with_schedule<Op, kRows, Order>(p, gpu, [&](auto best) { return best.plan(p); });
      },
  };
}

}  // namespace nvfp4::portable
