// Tokens of 16 bits, which are multiplied as they are, and the decode of weights that bf16 needs.
#pragma once

#include <cuda_bf16.h>

#include "core/decode.cuh"

namespace nvfp4 {

static __constant__ uint32_t times_4 = 4, times_16 = 16, times_64 = 64;  // See times_256.

// bf16 tokens can pass fp16's range, so their weights must be bf16 too. With its sign at bit
// 15 and its other bits at 8 to 6, a code is a bf16 of 2^-126 times its value. Scales are raised by
// 2^119, the most that 448 allows, so the product is a normal number and exact.
struct ToBfloat16 {
  using Element = __nv_bfloat16;
  using Pair = __nv_bfloat162;
  static constexpr float kShortBy = 0x1p7f;

  __device__ static Pair scales(uint32_t bytes) {
    const Pair exact = __float22bfloat162_rn(__half22float2(ToFloat16::scales(bytes)));
    return __hmul2(exact, __float2bfloat162_rn(0x1p119f));
  }

  // In each half of the word, the signs of the two low codes move up by 6 bits, and the magnitudes
  // of the two high codes down. Every sign then stands where a bf16 has it, 7 bits above its code.
  template <bool kScaled = true>
  __device__ static uint4 word(uint32_t codes, Pair scales, bool second) {
    const Pair scale = second ? __high2bfloat162(scales) : __low2bfloat162(scales);
    const auto finish = [scale](uint32_t bits) {
      bits &= 0x81C081C0;
      const Pair product = __hmul2(reinterpret_cast<const Pair&>(bits), scale);
      return kScaled ? reinterpret_cast<const uint32_t&>(product) : bits;
    };
    const uint32_t low = ptx::lop3_select(0x22002200, codes * times_64, codes);
    const uint32_t high = ptx::lop3_select(0x88008800, codes, codes >> 6);
    return {finish(low * times_64), finish(low * times_4), finish(high * times_16), finish(high)};
  }
};

// Puts the 8 values of Decode::word in the order of their codes.
__device__ inline uint4 in_order(uint4 v) {
  return {__byte_perm(v.x, v.y, 0x5410), __byte_perm(v.z, v.w, 0x5410),
          __byte_perm(v.x, v.y, 0x7632), __byte_perm(v.z, v.w, 0x7632)};
}

template <class Decode_>
struct Unpacked {
  static constexpr bool kPacked = false;
  using Decode = Decode_;
  static constexpr float kSumScale = Decode::kShortBy;

  // Puts 8 neighbouring values in the order of Decode::word.
  __device__ static uint4 arrange(uint4 v) {
    return {__byte_perm(v.x, v.z, 0x5410), __byte_perm(v.x, v.z, 0x7632),
            __byte_perm(v.y, v.w, 0x5410), __byte_perm(v.y, v.w, 0x7632)};
  }
};

using Float16 = Unpacked<ToFloat16>;
using Bfloat16 = Unpacked<ToBfloat16>;

}  // namespace nvfp4
