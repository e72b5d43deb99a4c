// The roles that keep Hopper's consumers fed: two loaders, the decoder of A, and two couriers.
#pragma once

#include "ptx/cluster.cuh"
#include "sm90/tile.cuh"

namespace nvfp4::sm90 {

// What can be done while the kernel before is finishing. The library has a use for that time.
template <class Op, class Tile>
__device__ void before_waiting(Op, const Cta<Tile>&) {}

// Fills a ring with the tile's rows of A, or with its columns of the weights.
template <class Tile, class Ring, bool kOfA>
struct Loader {
  const Cta<Tile>& cta;
  Ring& ring;
  const typename Ring::Maps& maps;
  typename Ring::Cursor at;

  __device__ void load(Place place, uint32_t half) const {
    ring.load(at, maps, half, kOfA ? place.row + cta.first_decoded_row() : place.column,
              place.batch, kOfA ? cta.params.a_policy : cta.params.weight_policy);
  }

  // Everyone waits for the first stage, so it is asked for before the rest of the CTA is set up.
  __device__ void start(int reader_warps) const {
    init_barriers(ring.loaded, 1);
    init_barriers(ring.free, reader_warps);
    if constexpr (!kOfA) before_waiting(typename Tile::Op{}, cta);
    ptx::griddepcontrol_wait();
    cta.template for_each_piece<true>(
        [&](Piece piece) { load(cta.locate(piece.tile), piece.first); });
  }

  // Filling the whole ring at once would delay the stages that are needed first. So it pauses after
  // the second, and for a tall tile, which has the time, after the first too.
  __device__ void run() {
    constexpr bool kTall = Tile::kRows > 64;
    uint32_t count = 0;
    cta.for_each_piece([&](Piece piece) {
      const Place place = cta.locate(piece.tile);
#pragma unroll 1
      for (uint32_t half = 0; half < piece.halves; half += 2, at.advance(), ++count) {
        if (count > 0) ring.wait_until_free(at), load(place, piece.first + half);
        if (count == 1 || (kTall && count == 0)) ring.wait_until_loaded({kTall ? at.stage : 0});
      }
    });
  }
};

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

template <int kRows, int kStages, class Activations>
struct SourceOfA<kRows, kStages, Activations, true> : WeightsAsStored<ToFloat16> {
  using Stage = PackedStage<1, kRows>;
  using Shared = PackedRing<Stage, kStages>;
  using Params = typename Stage::Maps;
  static constexpr int kRegisters = kRows > 72 ? 72 : 56;

  static bool supports(const Problem&) { return true; }
  static double slowdown(int /*panels*/) { return 1; }  // A factor for the estimate.
  static Params params(const Problem& p) { return Stage::maps(p, &p.a, p.m); }

  template <class Tile>
  __device__ static Loader<Tile, Shared, true> loader(const Cta<Tile>& cta) {
    return {cta, cta.shared.a, cta.params.a};
  }

  // Each register that a lane decodes is its part of an 8x8 matrix. So stmatrix lays A out in the
  // very order of K in which a consumer's registers hold the weights. Warps take 8 rows in turn.
  template <class Tile>
  __device__ static void decode(const Cta<Tile>& cta, SlotWriter<Tile>& slots, int warp) {
    constexpr int kTurnRows = 8 * kWarpgroupWarps, kTurns = ceil_div(kRows, kTurnRows);
    const int lane = threadIdx.x % 32, stored_row = quad_row<1>(lane % 8);
    const uint32_t to =
        (8 * warp + stored_row) * Tile::kSlotRowBytes + (lane / 8 ^ stored_row) * 16;
    Shared& ring = cta.shared.a;
    typename Shared::Cursor at;

    cta.for_each_piece([&](Piece piece) {
      const uint32_t first_row = cta.locate(piece.tile).row + cta.first_decoded_row();
      RowOffsets from[kTurns];
      for (int i = 0; i < kTurns; ++i) {
        // A turn past the last row reads, for nothing, from the scales that follow it.
        const uint32_t row = i * kTurnRows + 8u * warp % (kRows < kTurnRows ? kRows : kTurnRows);
        from[i] = {cta.source_row(row) + quad_row<1>(lane / 4), first_row};
      }
      const bool whole = walk_halves(piece.halves, [&](int half, int) {
        RowShare<typename Tile::Decode> rows[kTurns];
        if (half == 0) ring.wait_until_loaded(at);
#pragma unroll
        for (int i = 0; i < kTurns; ++i) rows[i].load(ring.stages[at.stage], half, from[i]);
#pragma unroll
        for (int step = 2 * half; step < 2 * half + 2; ++step) {
          // A slot that must also reach the peer has less time, so a few rows are decoded early.
          uint4 early[4];
          constexpr int kEarly = Tile::kSharesA && kTurns <= 2 ? 2 * kTurns : 0;
#pragma unroll
          for (int i = 0; i < kEarly; ++i) early[i] = ptx::pinned(rows[i / 2].decode(step, i % 2));
          slots.write(step, [&](uint32_t slot) {
#pragma unroll
            for (int i = 0; i < kTurns; ++i, slot += kTurnRows * Tile::kSlotRowBytes) {
              if (i == kRows / kTurnRows && 8 * warp >= kRows % kTurnRows) break;
              for (int word : {0, 1}) {
                ptx::stmatrix_x4(slot + (to ^ 64 * word),
                                 kEarly ? early[2 * i + word] : rows[i].decode(step, word));
              }
            }
          });
        }
        if (half == 1) ring.release(at);
      });
      if (!whole) ring.release(at);
    });
  }
};

template <class Tile>
__device__ void run_decoder(const Cta<Tile>& cta, int warp) {
  SlotWriter<Tile> slots{cta};
  Tile::Source::decode(cta, slots, warp);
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
