// With one token, the weights need not be scaled. That saves a quarter of the decode.
//
// wgmma's 8 columns would be idle but for one. Instead, each takes one of a half's 8 blocks of 16,
// and has zeros elsewhere. A thread then gets a sum for each of its own blocks, and scales that.
#pragma once

#include "core/tokens_16bit.cuh"
#include "kernels/sm90_few/multiply.cuh"

namespace nvfp4::sm90_few {

template <class Tile>
struct OneToken {
  using Tokens = typename Tile::Op::Tokens;
  static constexpr bool kBfloat16 = std::is_same_v<Tokens, Bfloat16>;
  static constexpr float kSumScale = kBfloat16 ? 1 : Tokens::kSumScale;

  // A stage of the token is one vector for each lane, so an arranger loads it itself, which is
  // sooner than TMA could. Every stage takes the same places in a slot, so the zeros are set once.
  __device__ static void run_arranger(const Cta<Tile>& cta, u32 shift) {
    constexpr int kAtOnce = 4;  // Loads in flight.
    const u32 lane = threadIdx.x % 32;
#pragma unroll 1
    for (u32 slot = shift; slot < cta.layout.slots; slot += Tile::kShifts) {
      const auto vectors = reinterpret_cast<uint4*>(cta.tokens(slot));
      for (int i = 0; i < Tile::kTokenBytes / sizeof(uint4); i += 32) vectors[i + lane] = {};
    }
    __syncwarp();

    uint4 loaded[kAtOnce] = {};
    u32 turn = 0;
    ptx::griddepcontrol_wait();
    cta.for_each_stage(shift, Tile::kShifts, [&](u32 stage, u32 slot, u32 phase) {
      if (turn++ % kAtOnce == 0) {
        for (int i = 0; i < kAtOnce; ++i) {
          const u32 vector = 32 * (stage + i * Tile::kShifts) + lane;
          loaded[i] = vector < cta.params.k / 8 ? cta.params.tokens[vector] : uint4{};
        }
      }
      ptx::mbarrier_wait(shared_address(&cta.barriers.free[slot]), phase ^ 1);
      arrange(cta, slot, loaded[0]);
      cta.publish_tokens(slot);
      for (int i = 1; i < kAtOnce; ++i) loaded[i - 1] = loaded[i];
    });
  }

  __device__ static void multiply(const Cta<Tile>& cta, const Share<Tile>& share, u32 slot,
                                  typename Tile::Sums& sums) {
    float blocks[2][4] = {};  // By half, and then by row and block.
    u32 scales[2][2];
    for (int half : {0, 1}) ptx::pin_registers(blocks[half]);
    share.for_each_half(slot, [&](int half, const auto& own) {
      for (int row : {0, 1}) scales[half][row] = own.scales[row];
      share.multiply(blocks[half], slot, half, own,
                     [](u32 codes, int, bool) { return unscaled(codes); });
    });
    const float factor = kBfloat16 ? factors(cta)[slot] : 1;
    ptx::wgmma_wait_group<0>();
    for (int half : {0, 1}) ptx::pin_registers(blocks[half]);
    for (int row : {0, 1}) {
      const float2 a = __half22float2(ToFloat16::scales(scales[0][row]));
      const float2 b = __half22float2(ToFloat16::scales(scales[1][row]));
      const float *x = &blocks[0][2 * row], *y = &blocks[1][2 * row];
      sums[2 * row] += factor * (x[0] * a.x + x[1] * a.y + y[0] * b.x + y[1] * b.y);
    }
  }

  // Each lane of a quad has summed a quarter of K.
  __device__ static void finish(typename Tile::Sums& sums) {
    for (int distance : {1, 2}) {
      for (int row : {0, 1}) sums[2 * row] += __shfl_xor_sync(~0u, sums[2 * row], distance);
    }
  }

 private:
  // Compare ManyTokens::arrange.
  __device__ static void arrange(const Cta<Tile>& cta, u32 slot, uint4 own) {
    const u32 lane = threadIdx.x % 32, half = lane / 8 % 2, c = lane / 16 * 2 + lane / 4 % 2;
    const u32 w = lane % 4, column = 2 * c + w / 2, step = half + w / 2 * 2;
    const auto line = reinterpret_cast<uint4*>(cta.tokens(slot) + step * Tile::kTokenStepBytes +
                                               column * Tile::kTokenRowBytes);
    uint4 v = Tokens::arrange(own);
    if constexpr (kBfloat16) {
      const float factor = raise(v);
      if (lane == 0) factors(cta)[slot] = factor;
    }
    for (int i = 0; i < 4; ++i) (&line[(w % 2 * 4 + i) ^ column].x)[c] = (&v.x)[i];
  }

  // Decode::word, but for its last multiplication. That of fp16 is the submission's, which is to
  // carry nothing for this.
  __device__ static uint4 unscaled(u32 codes) {
    if constexpr (kBfloat16) return ToBfloat16::word<false>(codes, {}, false);
    constexpr u32 kMask = 0x8E008E00;
    const u32 low = (codes & 0x0F0F0F0F) * times_2[threadIdx.y] + 0x70707070;
    const u32 high = ptx::lop3_select(0x80808080, codes, codes >> 3);
    return {low * times_256 & kMask, high * times_256 & kMask, low & kMask, high & kMask};
  }

  __device__ static float* factors(const Cta<Tile>& cta) {
    return reinterpret_cast<float*>(cta.shared + cta.layout.factors);
  }

  // An unscaled code is a bf16 of 2^-126 times its value. This multiplies a stage's values by
  // 2^126, or by as much as the largest allows, and returns what the sums then lack.
  __device__ static float raise(uint4& v) {
    constexpr u32 kOne = 127, kLargest = 254;  // As exponents.
    const auto pairs = reinterpret_cast<__nv_bfloat162*>(&v);
    const __nv_bfloat162 two = __hmax2(__hmax2(__habs2(pairs[0]), __habs2(pairs[1])),
                                       __hmax2(__habs2(pairs[2]), __habs2(pairs[3])));
    const u32 own = __bfloat16_as_ushort(__hmax(two.x, two.y)) >> 7;
    const u32 exponent = __reduce_max_sync(~0u, min(max(own, kOne), kLargest));
    const u32 by = (2 * kOne + 126 - exponent) * 0x00800080;
    for (int i = 0; i < 4; ++i) pairs[i] *= reinterpret_cast<const __nv_bfloat162&>(by);
    return __uint_as_float(exponent << 23);
  }
};

}  // namespace nvfp4::sm90_few
