// The portable kernel's configs, and how each is launched.
#pragma once

#include "core/features.h"
#include "kernels/portable/estimate.cuh"
#include "kernels/portable/kernel.cuh"

namespace nvfp4::portable {

template <class Tile>
Plan plan_tiles(const typename Tile::Op::Problem& p, const Gpu& gpu, Teams teams) {
  const Work<Tile> work(p, gpu);
  const int64_t most_tiles = work.runs * work.units;
  require(most_tiles < 1 << 30, "c must have under 2^30 tiles, but has ", most_tiles);
  const Sizes all = work.sizes(teams);
  const typename Tile::Params params{
      p,
      {u32(p.b1.row_stride_bytes), u32(p.b2.row_stride_bytes)},
      uint16_t(teams.team_warps),
      uint16_t(ceil_div(1 << 15, teams.team_warps)),
      {p, 8 * Tile::kOctets, all},
      all.teams,
      all.room,
      Tile::Epilogue::params(p),
  };
  return make_plan(portable_kernel<Tile>, params, work.ctas, 1, 32 * teams.warps, gpu.shared_bytes);
}

// For tiles of up to kRows tokens.
template <class Op, int kRows>
Config<typename Op::Problem> config(std::string_view name) {
  using P = typename Op::Problem;
  using Any = TileConfig<Op, kRows>;
  // An instance for one round, where that was measured to gain.
  constexpr bool kGains = NVFP4_HAS_WGMMA && Op::Tokens::kPacked && kRows <= 16;
  using First = std::conditional_t<kGains, TileConfig<Op, kRows, OneRoundTiles>, Any>;
  return {
      name,
      [](const P& p, const Gpu& gpu) -> Estimate {
        // The feed has 32 bits for a stride, and for a place among the scales.
        const int64_t scales = (p.n / 128 + 1ll) * p.k;
        if ((p.b1.row_stride_bytes | p.b2.row_stride_bytes | scales) >> 32) return {};
        const Estimate first = Work<First>(p, gpu).best_teams();
        return first.us < INFINITY ? first : Work<Any>(p, gpu).best_teams();
      },
      [](const P& p, const Gpu& gpu, int variant) {
        const Teams teams = Teams::of(variant);
        return teams.one_round ? plan_tiles<First>(p, gpu, teams) : plan_tiles<Any>(p, gpu, teams);
      },
  };
}

}  // namespace nvfp4::portable
