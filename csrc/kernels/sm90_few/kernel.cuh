// Hopper's kernel for 1 to 64 tokens of 16 bits, where a launch's start and end count as much as
// its main loop. As in sm90/, the weights are decoded in registers and are wgmma's first operand.
//
//   panel      64 rows of weights: 32 columns of a gated c, or else 64
//   tile       up to 7 panels side by side, by all the tokens. A CTA has one, and no second
//   consumer   a warpgroup that multiplies one panel. Up to four, its ways, take its stages in turn
//   splits     the CTAs of a cluster, which share a tile and have a part of K each
//   octet      8 tokens
//
// The first warpgroup feeds the others. One or two of its warps are loaders, and the rest are
// arrangers, which put each stage of tokens in the order of K in which the weights are decoded.
// With one token, the arrangers also load it.
//
//   barrier         who arrives                     who waits     what is then safe
//   tokens_loaded   TMA's bytes                     arrangers     arranging a slot's tokens
//   ready           TMA's bytes, the arrangers      a consumer    multiplying a panel's stage
//   free            the warps of a slot's readers   its fillers   refilling the slot
//   sums_arrived    the bytes of a warp's twins     that warp     adding their sums to its own
//
// A CTA waits only for those of its own cluster, which the GPU runs together.
#pragma once

#include "kernels/sm90_few/exchange.cuh"
#include "kernels/sm90_few/loader.cuh"
#include "kernels/sm90_few/many_tokens.cuh"
#include "kernels/sm90_few/one_token.cuh"
#include "kernels/sm90_few/output.cuh"

namespace nvfp4::sm90_few {

template <class Tile>
using Method = std::conditional_t<Tile::kTokens == 1, OneToken<Tile>, ManyTokens<Tile>>;

// Setting up a barrier takes some 50 cycles, so each warp takes one of each kind.
template <class Tile>
__device__ void set_up(const Cta<Tile>& cta, u32 warp) {
  Barriers& barriers = cta.barriers;
  if (Tile::kTokensByTma) ptx::mbarrier_init(shared_address(&barriers.tokens_loaded[warp]), 1);
  ptx::mbarrier_init(shared_address(&barriers.ready[warp]), Tile::kLoaders + Tile::kArrangers);
  ptx::mbarrier_init(shared_address(&barriers.free[warp]), kWarpgroupWarps * cta.cut.panels);
  ptx::mbarrier_init(shared_address(&barriers.sums_arrived[warp]), 1);
  ptx::fence_mbarrier_init();
}

template <class Tile>
__device__ void run_feeder(const Cta<Tile>& cta, u32 warp) {
  if (warp >= Tile::kLoaders) {
    Method<Tile>::run_arranger(cta, warp - Tile::kLoaders);
  } else if (ptx::elect_sync()) {
    if constexpr (Tile::kLoaders == 1) {
      run_loader<Tile, true, true>(cta);
    } else {
      warp ? run_loader<Tile, false, true>(cta) : run_loader<Tile, true, false>(cta);
    }
    // Any sooner, and the next launch would prefetch on idle SMs while this one needs the memory.
    ptx::griddepcontrol_launch_dependents();
  }
  __syncwarp();
  if (cta.cut.splits > 1) ptx::cluster_wait();
}

template <class Tile>
__device__ void run_consumer(const Cta<Tile>& cta, u32 warp) {
  const Seat<Tile> seat(cta, warp);
  const Share<Tile> share(cta, seat);
  const Exchange<Tile> exchange(cta, seat);
  if (cta.cut.splits > 1) ptx::cluster_wait();
  ptx::griddepcontrol_wait();
  const Output<Tile> output(cta, seat);

  typename Tile::Sums sums = {};
  ptx::pin_registers(sums);
  cta.for_each_stage(seat.way, cta.cut.ways, [&](u32, u32 slot, u32 phase) {
    ptx::mbarrier_wait(cta.ready(slot, seat.panel), phase);
    Method<Tile>::multiply(cta, share, slot, sums);
    ptx::mbarrier_arrive_if(ptx::elect_sync(), shared_address(&cta.barriers.free[slot]));
  });
  Method<Tile>::finish(sums);
  output.store(sums, exchange.add_up(sums), Method<Tile>::kSumScale);
}

template <class Tile>
__global__ void __launch_bounds__((1 + Tile::kMostConsumers) * kWarpgroupThreads, 1)
    few_tokens_kernel(const __grid_constant__ Params<Tile> params) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  const Cta<Tile> cta{params, shared_bytes};
  const u32 warp = ptx::warp_index();
  if (warp == 0 && ptx::elect_sync()) prefetch_maps(params);
  if (ptx::elect_sync()) set_up(cta, warp);

  // This is a __syncthreads in two parts, so that the loaders need not wait for the prefetch.
  if (warp < kWarpgroupWarps) {
    ptx::bar_sync(kFeedersMayStart, blockDim.x);
    ptx::bar_arrive(kConsumersMayStart, blockDim.x);
  } else {
    ptx::bar_arrive(kFeedersMayStart, blockDim.x);
    const Seat<Tile> seat(cta, warp - kWarpgroupWarps);
    if (seat.consumer < params.prefetchers) prefetch_weights(cta, seat);
    ptx::bar_sync(kConsumersMayStart, blockDim.x);
  }
  if (cta.cut.splits > 1) ptx::cluster_arrive_relaxed();
  warp < kWarpgroupWarps ? run_feeder(cta, warp) : run_consumer(cta, warp - kWarpgroupWarps);
}

}  // namespace nvfp4::sm90_few
