// Hopper's kernel for FP8 tokens. The weights stay packed until they are in registers, where they
// are rounded to E4M3, and wgmma then runs at twice its 16-bit rate.
//
// The order of work, the ring of weights, the sharing of tiles and the output are those of
// kernels/sm90/. The tokens need no decoder: TMA puts them straight into the slots.
//
//   warp 0            loads the weights, and then signals for shared tiles
//   warp 1            loads half of each slot's rows, into both CTAs of the pair
//   next warpgroups   consumers: round the weights, multiply them by the slots, finish the output
//
//   barrier       who arrives                     who waits   what is then safe
//   slot_loaded   warp 1; both CTAs' bytes        consumers   multiplying by the slot
//   slot_free     the consumers' warps of both    warp 1      refilling the slot in both
//
// The other barriers are as in kernels/sm90/kernel.cuh.
#pragma once

#include "kernels/sm90/kernel.cuh"
#include "kernels/sm90/output_linear.cuh"
#include "kernels/sm90/prefetch.cuh"
#include "kernels/sm90/tray_routed.cuh"
#include "kernels/sm90_fp8/multiply.cuh"
#include "ptx/registers.cuh"

namespace nvfp4::sm90_fp8 {

template <class Tile>
__device__ void load_tokens(const Cta<Tile>& cta) {
  auto& shared = cta.shared;
  RingCursor<Tile::kSlots> at;
  const auto wait_until_free = [&] {
    ptx::mbarrier_wait(shared_address(&shared.slot_free[at.stage]), at.phase ^ 1);
  };
  cta.for_each_piece([&](Piece piece) {
    const uint32_t row = cta.locate(piece.tile).row + cta.first_decoded_row();
    const uint32_t slots = (piece.halves + 1) / 2 * 2 * Tile::kPasses;  // Past K, all is zero.
#pragma unroll 1
    for (uint32_t i = 0; i < slots; ++i, at.advance()) {
      const uint32_t half = piece.first + i / (2 * Tile::kPasses) * 2 + i % 2;
      const uint32_t pass = i / 2 % Tile::kPasses;
      const uint32_t loaded = shared_address(&shared.slot_loaded[at.stage]);
      wait_until_free();
      ptx::mbarrier_arrive_expect_tx(loaded, sizeof(typename Tile::Slot));
      ptx::tma_load_to_both(
          shared_address(&shared.slots[at.stage][cta.first_decoded_row() * kHalfK]), cta.params.a,
          {half * kHalfK, row + pass * Tile::kPassRows, 0}, loaded);
    }
  });
  // The CTA must outlive its copies to the peer, and the peer's signals that it has read them.
#pragma unroll 1
  for (int i = 0; i < Tile::kSlots; ++i, at.advance()) wait_until_free();
}

template <class Tile>
__device__ void set_up_slots(const Cta<Tile>& cta) {
  auto& shared = cta.shared;
  ptx::prefetch_tensormap(cta.params.a);
  if (Tile::kHasTrays && !Tile::kRouted) ptx::prefetch_tensormap(cta.params.tray_map);
  init_barriers(shared.slot_loaded, 1);
  init_barriers(shared.slot_free, kPairCtas * Tile::kConsumerWarps);
  init_barriers(shared.sums_sent, kWarpgroupThreads);
  init_barriers(shared.sums_arrived, 1);
}

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, 1)
    fp8_gemm_kernel(const __grid_constant__ Params<Tile> params) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  const Cta<Tile> cta{params, *reinterpret_cast<typename Tile::Shared*>(shared_bytes)};
  const int warp = ptx::warp_index();

  if (warp <= kALoader && ptx::elect_sync()) {
    warp == kALoader ? set_up_slots(cta) : weight_loader(cta).start(Tile::kConsumerWarps);
    ptx::fence_mbarrier_init();
  }
  __syncwarp();
  ptx::griddepcontrol_launch_dependents();
  ptx::cluster_arrive_relaxed();
  ptx::cluster_wait();
  ptx::griddepcontrol_wait();

  if (warp >= kWarpgroupWarps) {
    ptx::setmaxnreg_inc<Tile::kConsumerRegisters>();
    run_consumer<Fp8Multiplier<Tile>>(cta, warp - kWarpgroupWarps);
  } else {
    ptx::setmaxnreg_dec<Tile::kLoaderRegisters>();
    if (warp == kALoader && ptx::elect_sync()) load_tokens(cta);
    if (warp == kWeightLoader) run_weight_loader(cta);
  }
}

}  // namespace nvfp4::sm90_fp8
