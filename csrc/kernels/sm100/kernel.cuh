// The Blackwell kernel. A pair of CTAs computes kRows x kColumns tiles of c with block-scaled
// tcgen05.mma, and keeps the sums of both products in tensor memory (TMEM). CTA 0 is the leader.
//
//   warp 0     loader      fills this CTA's stages with TMA, 256 of K at a time
//   warp 1     multiplier  owns TMEM; in the leader, issues the pair's scale copies and MMAs
//   warps 2-9  epilogue    turns the sums into outputs, and stores them with TMA
//
// The first two run their loops as whole warps and elect a lane only to issue. ptxas then keeps
// addresses and descriptors in uniform registers, which it will not do in one lane's loop.
//
//   barrier         in      arrivals                      waiter      then it is safe to
//   gate_loaded[s]  leader  its loader; both CTAs' bytes  multiplier  read A, B1 and their scales
//   up_loaded[s]    leader  its loader; both CTAs' bytes  multiplier  read B2 and its scales
//   stage_free[s]   both    a commit                      loader      refill the stage
//   gate_done       both    a commit                      epilogue    read the gate sums
//   up_done         both    a commit                      epilogue    read the up sums
//   sums_free       leader  both CTAs' epilogue warps     multiplier  write both CTAs' TMEM
//
// Where the gate has no lead, gate_done covers both products.
//
// A stage's scale columns are free when its shared memory is: the commit that frees the stage comes
// before the loads that the multiplier waits for.
#pragma once

#include "kernels/sm100/loader.cuh"
#include "kernels/sm100/multiply.cuh"
#include "kernels/sm100/output_gated.cuh"

#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1209
#error "The Blackwell kernel needs nvcc 12.9 or later"
#endif

namespace nvfp4::sm100 {

template <class Shared>
__device__ void init_barriers(Shared& shared, int rank) {
  const auto init = [](uint64_t& barrier, int arrivals) {
    ptx::mbarrier_init(shared_address(&barrier), arrivals);
  };
  if (rank == kLeader) {
    for (uint64_t& barrier : shared.gate_loaded) init(barrier, 1);
    for (uint64_t& barrier : shared.up_loaded) init(barrier, 1);
    init(shared.sums_free, kPairCtas * kEpilogueWarps);
  }
  for (uint64_t& barrier : shared.stage_free) init(barrier, 1);
  init(shared.gate_done, 1);
  init(shared.up_done, 1);
  ptx::fence_mbarrier_init();
}

// Allocates all of TMEM and gives its address to the MMA and epilogue warps. The loader does not
// take part, so that no load waits for this.
template <class Shared>
__device__ uint32_t allocate_tmem(Shared& shared, int warp) {
  constexpr int kAllocated = 1;  // A named barrier.
  if (warp == kMmaWarp) {
    ptx::tcgen05_alloc(shared_address(&shared.tmem), ptx::kTmemColumns);
    ptx::tcgen05_relinquish_alloc_permit();
  }
  ptx::tcgen05_fence_before_thread_sync();
  ptx::bar_sync(kAllocated, 32 * (1 + kEpilogueWarps));
  ptx::tcgen05_fence_after_thread_sync();
  return __shfl_sync(0xffffffff, shared.tmem, 0);  // The shuffle marks it as uniform.
}

template <class Tile>
__global__ void __cluster_dims__(kPairCtas) __launch_bounds__(kThreads, 1)
    dual_gemm_kernel(const __grid_constant__ Params<Tile> p) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<typename Tile::Shared*>(shared_bytes);
  const int warp = ptx::warp_index(), rank = blockIdx.x % kPairCtas;
  if (p.order.leaves_idle(blockIdx.x / kPairCtas)) return;

  // Past the wait for this cluster barrier, the other CTA is running and its barriers are ready.
  if (warp == kMmaWarp && ptx::elect_sync()) init_barriers(shared, rank);
  __syncwarp();
  ptx::cluster_arrive_relaxed();

  const auto first = p.order.locate(blockIdx.x / kPairCtas);
  uint32_t tmem = 0;
  if (warp == kLoadWarp) {
    run_loader<Tile>(p, shared, first, rank);
  } else {
    if (warp == kFirstEpilogueWarp && ptx::elect_sync()) prefetch(p, first, rank);
    __syncwarp();
    ptx::cluster_wait();
    tmem = allocate_tmem(shared, warp);
    // No sooner: the next kernel could take the TMEM and then wait for this one.
    ptx::griddepcontrol_launch_dependents();
    if (warp != kMmaWarp) {
      if constexpr (Tile::kGathers) clear_idle_lanes(shared);
      run_epilogue<Tile>(p, shared, tmem, first, rank, warp);
    } else if (rank == kLeader) {
      // An allocation starts at lane 0, which ptxas cannot know. So this address gets a uniform
      // register of its own, which a loader that gathers cannot crowd out.
      const uint32_t zero = Tile::kGathers ? tmem >> 16 : 0;
      run_multiplier<Tile>(p, (&shared)[zero], tmem, first);
    }
  }

  // Past this one, neither CTA touches TMEM or the other's shared memory again.
  __syncwarp();
  ptx::tcgen05_fence_before_thread_sync();
  ptx::cluster_arrive_relaxed();
  ptx::cluster_wait();
  ptx::tcgen05_fence_after_thread_sync();
  if (warp == kMmaWarp) ptx::tcgen05_dealloc(tmem, ptx::kTmemColumns);
  wait_for_stores();
}

}  // namespace nvfp4::sm100
