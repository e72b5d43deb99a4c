// 16-bit tokens, put in the order of K in which the weights are decoded. TMA cannot rearrange
// so finely. So the decoder's warps load them from global memory, a few steps ahead, which also
// lets each row come from anywhere. There is one batch of them.
#pragma once

#include "core/scaled_problem.h"
#include "core/tokens_16bit.cuh"
#include "kernels/sm90/slots.cuh"
#include "orders/routed.h"

namespace nvfp4::sm90 {

template <int kRows, class Tokens>
struct StagedTokens : WeightsAsStored<typename Tokens::Decode> {
  static constexpr int kTurnRows = 4 * kWarpgroupWarps, kTurns = ceil_div(kRows, kTurnRows);
  static constexpr int kAhead = kTurns <= 2 ? 4 : 2;  // Steps, each a vector for every turn.
  static constexpr int kRegisters = 72;
  static_assert(kTurns <= 5, "more would not fit its registers");

  struct Shared {};

  struct Params {
    const uint4* data;
    const int* sources;
    int64_t row_stride;  // This and `k` are in vectors of 8 values.
    uint32_t k;
  };

  // A fit to times on an H200. A narrow tile has less time for its rows to arrive.
  static double slowdown(int panels) {
    return std::max(1.05, 1 + 0.018 * kRows / (panels * panels));
  }

  static Params params(const Problem& p, const int* sources = nullptr) {
    return {static_cast<const uint4*>(p.a.data), sources, p.a.row_stride_bytes / 16,
            uint32_t(p.k / 8)};
  }

  static Params params(const Routed::Problem<ScaledProblem>& p) {
    return params(p, p.routing.sources);
  }

  struct NoLoader {
    __device__ void start(int) const {}
    __device__ void run() const {}
  };

  template <class Tile>
  __device__ static NoLoader loader(const Cta<Tile>&) {
    return {};
  }

  // Warps take 4 rows in turn. A quad loads the first or second word of a step, for one row, so
  // that two quads use whole sectors. stmatrix takes an address for each quad, so that is all one
  // to it.
  template <class Tile>
  __device__ static void decode(const Cta<Tile>& cta, SlotWriter<Tile>& slots, int warp) {
    constexpr int kHalfVectors = kHalfK / 8;
    const auto has_turn = [&](int i) {
      return i < kRows / kTurnRows || 4 * warp < kRows % kTurnRows;
    };
    const Params& a = cta.params.a;
    const int lane = threadIdx.x % 32, stored_row = 4 * warp + lane % 8 / 2;
    const uint32_t to =
        stored_row * Tile::kSlotRowBytes + ((lane % 2 * 4 + lane / 8) ^ stored_row % 8) * 16;

    cta.for_each_piece([&](Piece piece) {
      const Place place = cta.locate(piece.tile);
      const uint32_t first = piece.first * kHalfVectors + lane % 4 * 4 + lane / 4 % 2;
      // These two count from this lane's first vector in the current stage, as do steps below.
      int left = min(a.k, (piece.first + piece.halves) * kHalfVectors) - first;
      const uint4* from[kTurns];
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        const uint32_t wanted = cta.source_row(i * kTurnRows + 4 * warp + lane / 8);
        const uint32_t row = place.row + min(cta.first_decoded_row() + wanted, place.rows - 1);
        from[i] =
            a.data + (Tile::kRouted && a.sources ? a.sources[row] : row) * a.row_stride + first;
      }

      uint4 vectors[kAhead][kTurns];
      const auto request = [&](int step) {
        const int at = step / 2 * kHalfVectors + step % 2 * 2;
#pragma unroll
        for (int i = 0; i < kTurns; ++i) {
          vectors[step % kAhead][i] = at < left && has_turn(i) ? __ldcg(from[i] + at) : uint4{};
        }
      };
#pragma unroll
      for (int step = 0; step < kAhead; ++step) request(step);

      walk_halves(piece.halves, [&](int half, int) {
#pragma unroll
        for (int step = 2 * half; step < 2 * half + 2; ++step) {
          slots.write(step, [&](uint32_t slot) {
#pragma unroll
            for (int i = 0; i < kTurns && has_turn(i); ++i) {
              ptx::stmatrix_x4(slot + i * kTurnRows * Tile::kSlotRowBytes + to,
                               Tokens::arrange(vectors[step % kAhead][i]));
            }
          });
          request(step + kAhead);
        }
        if (half == 0) return;
        left -= 2 * kHalfVectors;
        for (const uint4*& row : from) row += 2 * kHalfVectors;
      });
    });
  }
};

}  // namespace nvfp4::sm90
