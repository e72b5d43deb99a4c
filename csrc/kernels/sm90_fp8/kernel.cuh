// Hopper's kernel for FP8 tokens. The weights stay packed until they are in registers, where they
// are rounded to E4M3, and wgmma then runs at twice its 16-bit rate.
//
// The order of work, the ring of weights and the sharing of tiles are those of kernels/sm90/.
// The tokens need no decoder: TMA puts them straight into the slots.
//
//   warp 0            loads the weights, and then signals for shared tiles
//   warp 1            loads half of each slot's rows, into both CTAs of the pair
//   next warpgroups   consumers: round the weights, multiply them by the slots, finish the output
//
//   barrier       who arrives                     who waits   what is then safe
//   pass_loaded   warp 1; both CTAs' bytes        consumers   multiplying by a pass's two slots
//   pass_done     the consumers' warps of both    warp 1      refilling them in both
//
// The other barriers are as in kernels/sm90/kernel.cuh.
#pragma once

#include "kernels/sm90/kernel.cuh"
#include "kernels/sm90/prefetch.cuh"
#include "kernels/sm90_fp8/multiply.cuh"
#include "kernels/sm90_fp8/output.cuh"
#include "ptx/registers.cuh"

namespace nvfp4::sm90_fp8 {

template <class Tile>
__device__ void load_tokens(const Cta<Tile>& cta) {
  auto& shared = cta.shared;
  uint32_t filled = 0;
  cta.for_each_piece([&](Piece piece) {
    const uint32_t row = cta.locate(piece.tile).row + cta.first_decoded_row();
    const uint32_t slots = (piece.halves + 1) / 2 * 2 * Tile::kPasses;  // Past K, all is zero.
#pragma unroll 1
    for (uint32_t i = 0; i < slots; ++i, ++filled) {
      const uint32_t half = piece.first + i / (2 * Tile::kPasses) * 2 + i % 2;
      const uint32_t pass = i / 2 % Tile::kPasses, loaded = shared.pass_loaded.of(filled / 2);
      auto& slot = shared.slots[filled % Tile::kSlots];
      if (filled >= Tile::kSlots) shared.pass_done.wait((filled - Tile::kSlots) / 2);
      if (i % 2 == 0) ptx::mbarrier_arrive_expect_tx(loaded, 2 * sizeof slot);
      ptx::tma_load_to_both(shared_address(&slot[cta.first_decoded_row() * kHalfK]), cta.params.a,
                            {half * kHalfK, row + pass * Tile::kPassRows, 0}, loaded);
    }
  });
  // The CTA must outlive its copies to the peer, and the peer's signals that it has read them.
  if (filled) shared.pass_done.wait(filled / 2 - 1);
}

template <class Tile>
__device__ void consume(const Cta<Tile>& cta, int consumer) {
  Fp8Multiplier<Tile> multiplier(cta);
  const Fp8Output<Tile> output(cta, consumer);
  const auto epilogue_at = [&](Place place) {
    return typename Tile::Epilogue(cta.params.epilogue, Fp8::kSumScale, place.batch);
  };
  cta.for_each_piece([&](Piece piece) {
    // An epilogue's reads are best begun now. But the tallest tiles can keep only one word through
    // the main loop, and work out the rest again.
    enum : uint32_t { kSends = 1u << 31, kCollects = 1u << 30 };
    const Place place = cta.locate(piece.tile);
    const auto epilogue = epilogue_at(place);
    if (piece.finishes) output.fetch_factors(place);
    const uint32_t duty = !piece.finishes ? kSends : piece.first ? kCollects : 0;
    const uint32_t memo = __shfl_sync(~0u, piece.tile | duty, 0);
    typename Tile::Sums sums;
    multiplier.multiply(sums, piece.halves, place.column);
    const Place kept = Tile::kHasSpareRegisters ? place : cta.locate(memo % kCollects);
    const auto kept_epilogue = Tile::kHasSpareRegisters ? epilogue : epilogue_at(kept);
    if constexpr (Tile::kSharesTiles) {
      if (memo & kSends) return Parcel<Tile>::send(cta, sums, consumer);
      if (memo & kCollects) Parcel<Tile>::collect(cta, sums, consumer);
    }
    output.store(kept_epilogue, sums, kept);
  });
  ptx::bulk_wait_group_read();
}

template <class Tile>
__device__ void set_up_slots(const Cta<Tile>& cta) {
  auto& shared = cta.shared;
  ptx::prefetch_tensormap(cta.params.a);
  ptx::prefetch_tensormap(cta.params.tray_map);
  init_barriers(shared.pass_loaded.ring, 1);
  init_barriers(shared.pass_done.ring, kPairCtas * Tile::kConsumerWarps);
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
    consume(cta, warp / kWarpgroupWarps - 1);
  } else {
    ptx::setmaxnreg_dec<Tile::kLoaderRegisters>();
    if (warp == kALoader && ptx::elect_sync()) load_tokens(cta);
    if (warp == kWeightLoader) run_weight_loader(cta);
  }
}

}  // namespace nvfp4::sm90_fp8
