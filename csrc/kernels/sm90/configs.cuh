// Hopper's configs, and how each is launched.
#pragma once

#include <chrono>
#include <cstddef>

#include "kernels/sm90/estimate.cuh"
#include "kernels/sm90/kernel.cuh"

namespace nvfp4::sm90 {

template <class Tile>
Plan plan_deal(void (*kernel)(Params<Tile>), const typename Tile::Op::Problem& p, Deal deal) {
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
      Tile::kHasTrays && !Tile::kRouted
          ? output_map(p, Tile::kTrayColumns, Tile::kTrayRows, kSwizzle)
          : CUtensorMap{},
      in_step || p.m <= Tile::kRows ? CachePolicy::kEvictFirst : CachePolicy::kEvictNormal,
      in_step ? CachePolicy::kEvictFirst : CachePolicy::kEvictNormal,
      Tile::Order::of(p),
      {shared, shared * grains, halves, Divisor(deal.workers), Divisor(grains),
       p.k % kStageK == kScaleBlockK ? halves : 0},
      Tile::TokenFeed::params(p),
      static_cast<typename Tile::Output*>(p.c),
      p.n,
      nullptr,
      (2 * now + 1) * 0x9E3779B97F4A7C15,  // Never zero, and like no other data.
      Tile::Epilogue::params(p),
  };
  const int64_t ctas = deal.workers * Tile::kCtas;
  Plan plan =
      make_plan(kernel, params, ctas, Tile::kCtas, Tile::kThreads, sizeof(typename Tile::Shared));
  if (deal.shared_tiles) plan.workspace_bytes = ctas * Tile::kConsumers * sizeof(Parcel<Tile>);
  plan.workspace_offset = offsetof(Params<Tile>, workspace);
  return plan;
}

// Named for one CTA's rows x columns of a gated C, with "/2" where a pair splits K.
// Without kMayShare there is less code to fetch before the first load.
template <class Op, int kRows, int kColumns, Pairing kPairing, bool kMayShare = true>
Config<typename Op::Problem> config(std::string_view name) {
  using Tile = TileConfig<Op, kRows, kColumns, kPairing, kMayShare>;
  return {name, estimate<Tile>, [](auto& p, auto& gpu, int /*variant*/) {
            return plan_deal(dual_gemm_kernel<Tile>, p,
                             best_deal<Tile>(p, Tile::Order::count(p), gpu));
          }};
}

}  // namespace nvfp4::sm90
