// How a slot of decoded tokens gets from the decoder's warps, by a courier, to the consumers.
#pragma once

#include "kernels/sm90/tile.cuh"
#include "ptx/cluster.cuh"

namespace nvfp4::sm90 {

// The decoder's side of the slots.
template <class Tile>
struct SlotWriter {
  const Cta<Tile>& cta;
  SlotPhases phases;

  __device__ void wait_until_consumed(int step) const {
    ptx::mbarrier_wait(shared_address(&cta.shared.slot_consumed[step]),
                       phases.of_half[step / 2] ^ 1);
  }

  // Each warp calls fill(address of the first row) once the slot is free.
  template <class Fill>
  __device__ void write(int step, Fill fill) {
    wait_until_consumed(step);
    fill(cta.own_rows(step));
    __syncwarp();
    if (threadIdx.x % 32 == 0) ptx::mbarrier_arrive(shared_address(&cta.shared.slot_written[step]));
    phases.of_half[step / 2] ^= step % 2;
  }
};

template <class Tile>
__device__ void run_decoder(const Cta<Tile>& cta, int warp) {
  SlotWriter<Tile> slots{cta};
  Tile::TokenFeed::decode(cta, slots, warp);
  // The CTA must outlive its copies to the peer, and the peer's signals that it has read them.
#pragma unroll
  for (int step = 0; Tile::kSharesA && step < kStepsPerStage; ++step)
    slots.wait_until_consumed(step);
}

// A courier serves every other slot. It does what would stall the decoder: the proxy fence that
// lets wgmma see the slot, and the copy to the peer.
template <class Tile>
__device__ void run_courier(const Cta<Tile>& cta, int courier) {
  SlotPhases phases;
  cta.for_each_piece([&](Piece piece) {
    walk_halves(piece.halves, [&](int half, int) {
      const int step = 2 * half + courier;
      const uint32_t ready = shared_address(&cta.shared.slot_ready[step]);
      ptx::mbarrier_wait(shared_address(&cta.shared.slot_written[step]), phases.of_half[half]);
      phases.of_half[half] ^= 1;
      ptx::fence_proxy_async();
      if constexpr (Tile::kSharesA) {
        constexpr int kBytes = Tile::kDecodedRows * Tile::kSlotRowBytes;
        const uint32_t rows = cta.own_rows(step), peer = cta.rank ^ 1;
        ptx::bulk_copy_to_peer(ptx::mapa(rows, peer), rows, kBytes, ptx::mapa(ready, peer));
        ptx::mbarrier_arrive_expect_tx(ready, kBytes);  // What the peer sends in return.
      } else {
        ptx::mbarrier_arrive(ready);
      }
    });
  });
}

}  // namespace nvfp4::sm90
