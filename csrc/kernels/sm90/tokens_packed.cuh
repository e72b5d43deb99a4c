// NVFP4 tokens: TMA brings them into a ring, and the decoder's warps decode them into the slots.
#pragma once

#include "kernels/sm90/loader.cuh"
#include "kernels/sm90/slots.cuh"

namespace nvfp4::sm90 {

template <int kRows, int kStages>
struct PackedTokens : WeightsAsStored<ToFloat16> {
  using Stage = PackedStage<1, kRows>;
  using Shared = PackedRing<Stage, kStages>;
  using Params = typename Stage::Maps;
  static constexpr int kRegisters = kRows > 72 ? 72 : 56;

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
    // The busiest scheduler sets the pace. So if the last turn has rows for only two warps, those
    // take each step's first word, and the other two its second.
    constexpr int kHalvedTurn = (kRows - 1) % kTurnRows < kTurnRows / 2 ? kTurns - 1 : -1;
    const uint32_t halved_to = to % (kTurnRows / 2 * Tile::kSlotRowBytes) ^ warp / 2 * 64;
    const auto octet = [&](int turn) { return turn == kHalvedTurn ? warp % 2 : warp; };
    Shared& ring = cta.shared.a;
    typename Shared::Cursor at;

    cta.for_each_piece([&](Piece piece) {
      const uint32_t first_row = cta.locate(piece.tile).row + cta.first_decoded_row();
      RowOffsets from[kTurns];
      for (int i = 0; i < kTurns; ++i) {
        // A turn past the last row reads, for nothing, from the scales that follow it.
        const uint32_t row = i * kTurnRows + 8u * octet(i) % kTurnRows;
        from[i] = {cta.source_row(row) + quad_row<1>(lane / 4), first_row};
      }
      const bool whole = walk_halves(piece.halves, [&](int half, int left) {
        RowShare<typename Tile::Decode> rows[kTurns];
        if (half == 0) ring.wait_until_loaded(at);
#pragma unroll
        for (int i = 0; i < kTurns; ++i) rows[i].load(ring.stages[at.stage], half, from[i]);
        if constexpr (Tile::kFolds) {
          const bool folded = left < 0 && cta.folds(piece.halves);
#pragma unroll
          for (int i = 0; folded && i < kTurns; ++i) rows[i].fold();
        }
        if constexpr (kHalvedTurn >= 0) rows[kHalvedTurn].skip_first_words(warp / 2);
#pragma unroll
        for (int step = 2 * half; step < 2 * half + 2; ++step) {
          // A slot that must also reach the peer has less time, so a few rows are decoded early.
          uint4 early[4];
          constexpr int kEarly =
              Tile::kSharesA && kTurns <= 2 ? 2 * kTurns - (kHalvedTurn >= 0) : 0;
#pragma unroll
          for (int i = 0; i < kEarly; ++i) early[i] = ptx::pinned(rows[i / 2].decode(step, i % 2));
          slots.write(step, [&](uint32_t slot) {
#pragma unroll
            for (int i = 0; i < kTurns; ++i, slot += kTurnRows * Tile::kSlotRowBytes) {
              if (i == kRows / kTurnRows && 8 * octet(i) >= kRows % kTurnRows) break;
              for (int word : {0, 1}) {
                if (i == kHalvedTurn && word == 1) break;
                ptx::stmatrix_x4(slot + (i == kHalvedTurn ? halved_to : to ^ 64 * word),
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

}  // namespace nvfp4::sm90
