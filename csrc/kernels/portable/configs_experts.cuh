// The portable kernel's configs for experts with 16-bit tokens.
#pragma once

#include "kernels/portable/configs.cuh"

namespace nvfp4::portable {

// Tiles of 8 tokens run near memory's full rate. It is higher for a larger team, whose members read
// neighbouring lines of a row together.
namespace cost {
inline constexpr double kLossOfALoneWarp = 0.1;
}

template <class Tile>
Teams fastest_to_read(const Work<Tile>& work, Teams best) {
  const auto time = [&](Teams t) {
    return work.microseconds(t) * (1 + cost::kLossOfALoneWarp / t.team_warps);
  };
  for (u32 warps = 4; warps <= Tile::kMostWarps; warps += 4) {
    if (warps * (work.kBufferBytes + work.kUnitBytes) > work.shared_bytes) break;
    for (Teams t{warps, 1, false}; t.team_warps <= std::min(warps, work.stages); ++t.team_warps) {
      if (warps % t.team_warps == 0 && time(t) < time(best)) best = t;
    }
  }
  return best;
}

// Its time stays the common estimate's, which is comparable with other configs'.
template <class Op, int kRows>
Config<typename Op::Problem> expert_config(std::string_view name) {
  auto own = config<Op, kRows>(name);
  if constexpr (kRows == 8) {
    own.estimate = [](const typename Op::Problem& p, const Gpu& gpu) -> Estimate {
      const auto [us, variant] = config<Op, kRows>("").estimate(p, gpu);
      if (us == INFINITY) return {};
      const Work<TileConfig<Op, kRows>> work(p, gpu);
      return {us, fastest_to_read(work, Teams::of(variant)).variant()};
    };
  }
  return own;
}

}  // namespace nvfp4::portable
