// Each token is a column of the wgmma, and the weights are scaled as they are decoded.
#pragma once

#include "kernels/sm90_few/multiply.cuh"

namespace nvfp4::sm90_few {

template <class Tile>
struct ManyTokens {
  using Tokens = typename Tile::Op::Tokens;
  static constexpr float kSumScale = Tokens::kSumScale;

  __device__ static void run_arranger(const Cta<Tile>& cta, u32 warp) {
    cta.for_each_stage(0, 1, [&](u32, u32 slot, u32 phase) {
      ptx::mbarrier_wait(shared_address(&cta.barriers.tokens_loaded[slot]), phase);
      arrange(cta, slot, warp);
      cta.publish_tokens(slot);
    });
  }

  // Puts an arranger's part of a stage in the weights' order of K, where it lies.
  //
  // In a half, a token has 16 vectors of 8 values. Lane c of a quad decodes the codes for vectors
  // 4c to 4c + 3, and wgmma takes a pair of values from each lane in turn. So vectors 4c + w, for
  // all four c, are transposed into vectors 4w to 4w + 3. A job is that for 8 tokens.
  __device__ static void arrange(const Cta<Tile>& cta, u32 slot, int warp) {
    constexpr int kJobs = 2 * Tile::kOctets, kJobBytes = 8 * Tile::kTokenRowBytes;
    constexpr int kTurns = ceil_div(kJobs, Tile::kArrangers), kAtOnce = kTurns > 1 ? 2 : 1;
    const u32 row = threadIdx.x % 8, w = threadIdx.x % 32 / 8;
    const auto has_turn = [&](int turn) {
      return turn < kJobs / Tile::kArrangers || (turn < kTurns && warp < kJobs % Tile::kArrangers);
    };
    const auto vector = [&](int turn, u32 i) -> uint4& {
      const u32 own = warp * kJobBytes + row * Tile::kTokenRowBytes + (i % 8 ^ row) * 16;
      return *reinterpret_cast<uint4*>(cta.tokens(slot) + own + i / 8 * Tile::kTokenBytes / 2 +
                                       turn * Tile::kArrangers * kJobBytes);
    };
#pragma unroll
    for (int first = 0; first < kTurns; first += kAtOnce) {
      uint4 loaded[kAtOnce][4];
#pragma unroll
      for (int t = 0; t < kAtOnce && has_turn(first + t); ++t) {
        for (int c = 0; c < 4; ++c) loaded[t][c] = vector(first + t, 4 * c + w);
      }
      __syncwarp();
#pragma unroll
      for (int t = 0; t < kAtOnce && has_turn(first + t); ++t) {
        uint4 v[4];
        for (int c = 0; c < 4; ++c) v[c] = Tokens::arrange(loaded[t][c]);
        for (int i = 0; i < 4; ++i) {
          vector(first + t, 4 * w + i) = {(&v[0].x)[i], (&v[1].x)[i], (&v[2].x)[i], (&v[3].x)[i]};
        }
      }
    }
  }

  // Adds a stage's products to `sums`.
  __device__ static void multiply(const Cta<Tile>&, const Share<Tile>& share, u32 slot,
                                  typename Tile::Sums& sums) {
    using Decode = typename Tokens::Decode;
    share.for_each_half(slot, [&](int half, const auto& own) {
      const typename Decode::Pair scales[] = {Decode::scales(own.scales[0]),
                                              Decode::scales(own.scales[1])};
      share.multiply(sums, slot, half, own, [&](u32 codes, int row, bool second) {
        return Decode::word(codes, scales[row], second);
      });
    });
    ptx::wgmma_wait_group<0>();
  }

  __device__ static void finish(typename Tile::Sums& sums) { ptx::pin_registers(sums); }
};

}  // namespace nvfp4::sm90_few
