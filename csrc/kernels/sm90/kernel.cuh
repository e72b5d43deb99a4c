// The Hopper kernel. Its tensor cores have no FP4, so both operands are decoded on the way.
//
// It computes the transposed product, because wgmma takes only its first operand from registers:
// the weights are decoded there and go no further, and A is decoded into slots of shared memory.
//
//   warps 0 and 1   loaders: TMA, into a ring of weights and a ring of A
//   warps 2 and 3   couriers: publish each slot, here and in a peer that shares A
//   next warpgroups consumers: decode the weights, multiply them by the slots, finish the output
//   last warpgroup  the decoder: A, into the slots
//
//   barrier            who arrives                   who waits    what is then safe
//   a ring's loaded    TMA's bytes                   its readers  reading the stage
//   a ring's free      its readers' warps            its loader   refilling the stage
//   slot_written       the decoder's warps           a courier    publishing the slot
//   slot_ready         a courier, the peer's copy    consumers    multiplying by the slot
//   slot_consumed      the warps of all consumers    the decoder  refilling the slot, here and in
//                      that use these rows                        a peer that shares A
//   peer_has_room      the peer's loader             consumers    sending sums to the peer
//   sums_sent          a consumer's threads          a loader     raising their parcel's flag
//   sums_arrived       the peer's bytes, a loader    a consumer   adding other CTAs' sums
#pragma once

#include "kernels/sm90/exchange.cuh"
#include "kernels/sm90/output.cuh"
#include "kernels/sm90/tokens_packed.cuh"
#include "orders/dense_tiles.cuh"
#include "ptx/registers.cuh"

namespace nvfp4::sm90 {

enum Warp { kWeightLoader, kALoader, kFirstCourier };

template <class Tile>
__device__ void run_consumer(const Cta<Tile>& cta, int warp) {
  Multiplier<Tile> multiplier(cta, warp);
  cta.for_each_piece([&](Piece piece) {
    // What must outlast the main loop goes in one word, as the tallest tile has no more to spare.
    enum : uint32_t { kSends = 1u << 31, kCollects = 1u << 30 };
    const uint32_t duty = !piece.finishes ? kSends : piece.first ? kCollects : 0;
    const uint32_t memo = __shfl_sync(~0u, piece.tile | duty, 0);
    typename Tile::Sums sums;
    multiplier.multiply(sums, piece.halves, cta.locate(piece.tile).column);
    // Any factors that it reads are on their way while the sums come together.
    const Place place = cta.locate(memo % kCollects);
    const typename Tile::Epilogue epilogue(cta.params.epilogue, Tile::Op::Tokens::kSumScale,
                                           place.batch);
    if constexpr (Tile::kSplitsK) swap_halves(cta, sums, piece.halves, warp);
    if constexpr (Tile::kSharesTiles) {
      if (memo & kSends) return Parcel<Tile>::send(cta, sums, warp / kWarpgroupWarps);
      if (memo & kCollects) Parcel<Tile>::collect(cta, sums, warp / kWarpgroupWarps);
    }
    store_tile(cta, epilogue, sums, place, warp);
  });
  if (Tile::kHasTrays) ptx::bulk_wait_group_read();
}

template <class Tile>
__device__ Loader<Tile, typename Tile::Weights, false> weight_loader(const Cta<Tile>& cta) {
  return {cta, cta.shared.weights, cta.params.weights};
}

template <class Tile>
__device__ void run_weight_loader(const Cta<Tile>& cta) {
  if (ptx::elect_sync()) {
    auto loader = weight_loader(cta);
    loader.run();
    if constexpr (Tile::kSplitsK) {
      for (int i = 1; i < Tile::kStages; ++i, loader.at.advance()) {
        loader.ring.wait_until_free(loader.at);
      }
      const uint32_t has_room = shared_address(cta.shared.peer_has_room);
      ptx::mbarrier_arrive_cluster(ptx::mapa(has_room, cta.rank ^ 1));
    }
  }
  if constexpr (Tile::kSharesTiles) __syncwarp(), Parcel<Tile>::signal(cta);
}

template <class Tile>
__device__ void run_feeder(const Cta<Tile>& cta, int warp) {
  if (warp == kWeightLoader) return run_weight_loader(cta);
  if (!ptx::elect_sync()) return;
  warp < kFirstCourier ? Tile::TokenFeed::loader(cta).run()
                       : run_courier(cta, warp - kFirstCourier);
}

template <class Tile>
__device__ void set_up(const Cta<Tile>& cta, int warp) {
  auto& shared = cta.shared;
  // As a switch, this would wait for a table in constant memory.
  if (warp < kALoader) {
    weight_loader(cta).start(Tile::kConsumerWarps);
  } else if (warp % 2) {
    Tile::TokenFeed::loader(cta).start(kWarpgroupWarps);
  } else {
    init_barriers(shared.slot_written, kWarpgroupWarps);
    init_barriers(shared.slot_ready, 1);
    init_barriers(shared.slot_consumed, Tile::kConsumerWarps * (Tile::kSharesA ? kPairCtas : 1));
    init_barriers(shared.peer_has_room, 1);
    if (Tile::kSharesTiles) init_barriers(shared.sums_sent, kWarpgroupThreads);
    init_barriers(shared.sums_arrived, 1);
    if (Tile::kHasTrays) ptx::prefetch_tensormap(cta.params.tray_map);
  }
  ptx::fence_mbarrier_init();
}

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, 1)
    dual_gemm_kernel(const __grid_constant__ Params<Tile> params) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  const Cta<Tile> cta{params, *reinterpret_cast<typename Tile::Shared*>(shared_bytes)};
  const int warp = ptx::warp_index();

  if (warp <= kFirstCourier && ptx::elect_sync()) set_up(cta, warp);
  __syncwarp();
  ptx::griddepcontrol_launch_dependents();
  if constexpr (Tile::kCtas > 1) {
    ptx::cluster_arrive_relaxed();
    ptx::cluster_wait();
  } else {
    __syncthreads();
  }
  ptx::griddepcontrol_wait();

  constexpr int kFirstDecoder = kWarpgroupWarps + Tile::kConsumerWarps;
  if (warp >= kWarpgroupWarps && warp < kFirstDecoder) {
    ptx::setmaxnreg_inc<Tile::kConsumerRegisters>();
    run_consumer(cta, warp - kWarpgroupWarps);
  } else if (warp >= kWarpgroupWarps) {
    ptx::setmaxnreg_dec<Tile::kDecoderRegisters>();
    run_decoder(cta, warp - kFirstDecoder);
  } else {
    ptx::setmaxnreg_dec<Tile::kFeederRegisters>();
    run_feeder(cta, warp);
  }
}

}  // namespace nvfp4::sm90
