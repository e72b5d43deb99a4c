// The FP8 kernel's configs: what each should cost, and how it is launched.
#pragma once

#include "kernels/sm90/configs.cuh"
#include "kernels/sm90_fp8/kernel.cuh"

namespace nvfp4::sm90_fp8 {

// The cycles of half a stage: the rounding's, and the tensor cores'. A fit to an H200.
template <class Tile>
constexpr double half_cycles() {
  return 400 + 3.9 * Tile::kRows;
}

// Named for one CTA's rows x columns of a gated c.
template <class Op, int kRows, int kPasses = 1>
Config<typename Op::Problem> config(std::string_view name) {
  using Tile = Fp8Tile<Op, kRows, kPasses>;
  using P = typename Op::Problem;
  return {
      name,
      [](const P& p, const Gpu& gpu) -> Estimate {
        if (Tile::Order::count(p) >= 1 << 30) return {};
        const int64_t tiles = Tile::Order::likely_count(p);
        return {2.1 + best_deal<Tile>(p, tiles, gpu, half_cycles<Tile>()).cycles / kCyclesPerUs};
      },
      [](const P& p, const Gpu& gpu, int /*variant*/) {
        const Deal deal = best_deal<Tile>(p, Tile::Order::count(p), gpu, half_cycles<Tile>());
        Plan plan = plan_deal<Tile>(fp8_gemm_kernel<Tile>, p, deal);
        const CUtensorMap ragged = RaggedRows<Tile>::map(p);  // In place of the plain one.
        std::memcpy(plan.params + offsetof(Params<Tile>, tray_map), &ragged, sizeof ragged);
        return plan;
      },
  };
}

}  // namespace nvfp4::sm90_fp8
