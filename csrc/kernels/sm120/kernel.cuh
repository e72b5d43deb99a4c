// The GeForce kernel, for sm_120 and sm_121: RTX 50, RTX PRO 6000 and DGX Spark.
//
// These chips have TMA and a block-scaled mma.sync, but no tensor memory and no wgmma. A CTA stays
// for the whole launch and takes tiles in turn. Codes and scales are multiplied as they are stored.
//
//   warps 0-7   multipliers   each sums a quarter of the tile's columns for half of its tokens, in
//                             registers, and then stores them
//   warp 8      loader        fills the stages with TMA, 128 of K at a time
//
//   barrier     arrivals                     waiter        then it is safe to
//   loaded[s]   the loader, and its bytes    multipliers   read the stage
//   free[s]     each multiplier              loader        refill it
#pragma once

#include "kernels/sm120/multiply.cuh"
#include "ptx/registers.cuh"

namespace nvfp4::sm120 {

template <class Tile>
__device__ void set_up(const typename Tile::Params& p, typename Tile::Shared& shared) {
  for (const OperandMaps* maps : {&p.sides[0], &p.sides[1], &p.tokens}) {
    ptx::prefetch_tensormap(maps->codes);
    ptx::prefetch_tensormap(maps->scales);
  }
  for (uint64_t& barrier : shared.loaded) ptx::mbarrier_init(shared_address(&barrier), 1);
  for (uint64_t& barrier : shared.free) ptx::mbarrier_init(shared_address(&barrier), kMmaWarps);
  ptx::fence_mbarrier_init();
}

template <class Tile>
__global__ void __launch_bounds__(kThreads, 1)
    dual_gemm_kernel(const __grid_constant__ typename Tile::Params p) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<typename Tile::Shared*>(shared_bytes);
  const int warp = ptx::warp_index();

  if (warp == kLoadWarp && ptx::elect_sync()) set_up<Tile>(p, shared);
  __syncthreads();
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();

  if (warp < kMmaWarps) {
    ptx::setmaxnreg_inc<kMmaRegisters>();
    run_multiplier<Tile>(p, shared, warp);
  } else {
    ptx::setmaxnreg_dec<kLoadRegisters>();
    if (warp == kLoadWarp) run_loader<Tile>(p, shared);
  }
}

}  // namespace nvfp4::sm120
