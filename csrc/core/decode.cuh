// NVFP4 to 16-bit floats, exactly, in registers, for tensor cores that have no FP4.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "ptx/math.cuh"

namespace nvfp4 {

// Shifting left by factors that the compiler cannot see gives the logic pipe and the multiply pipe
// seven each of the 14 instructions below.
// Indexing by threadIdx.y, always 0, keeps the first in a register of its own.
static __constant__ uint32_t times_2[] = {2, 2}, times_256 = 256;

// With its sign at bit 15 and its other bits at 11 to 9, a code is an fp16 of 2^-14 times its
// value, subnormals included. Multiplying by a scale rounds nothing: the product has at most 6
// significant bits, and is a multiple of 2^-14 * 0.5 * 2^-9, which is fp16's smallest step.
struct ToFloat16 {
  using Element = __half;
  using Pair = __half2;
  static constexpr float kShortBy = 0x1p14f;  // The true values over the decoded ones.

  // The two scales in the low half of `bytes`.
  __device__ static Pair scales(uint32_t bytes) {
#if __CUDA_ARCH__ >= 890
    return __nv_cvt_fp8x2_to_halfraw2(bytes, __NV_E4M3);
#else
    // Moved down a bit, a scale is an fp16 of 2^-8 times its value. Only a NaN carries to bit 14.
    const uint32_t high = __byte_perm(bytes, 0, 0x1404), size = high >> 1 & 0x3F803F80;
    const uint32_t bits = (high & 0x80008000) | size | ((size + 0x00800080) & 0x40004000);
    return __hmul2(reinterpret_cast<const Pair&>(bits), __float2half2_rn(256));
#endif
  }

  // The 8 codes of a word, times the first or second of `scales`.
  // Register i holds codes i and i + 4.
  __device__ static uint4 word(uint32_t codes, Pair scales, bool second) {
    const Pair scale = second ? __high2half2(scales) : __low2half2(scales);
    const auto finish = [scale](uint32_t bits) {
      bits &= 0x8E008E00;
      const __half2 product = __hmul2(reinterpret_cast<const __half2&>(bits), scale);
      return reinterpret_cast<const uint32_t&>(product);
    };
    // Each byte of `low` and `high` becomes the top byte of an fp16, but for bits that the mask
    // drops. A low nibble's sign rides a carry up to bit 7; a high nibble's is there already.
    const uint32_t low = (codes & 0x0F0F0F0F) * times_2[threadIdx.y] + 0x70707070;
    const uint32_t high = ptx::lop3_select(0x80808080, codes, codes >> 3);
    return {finish(low * times_256), finish(high * times_256), finish(low), finish(high)};
  }
};

// Tokens in NVFP4, and how a kernel that decodes is to treat them. Compare core/tokens_16bit.cuh.
struct Nvfp4 {
  static constexpr bool kPacked = true;
  using Decode = ToFloat16;
  static constexpr float kSumScale = Decode::kShortBy * Decode::kShortBy;
};

}  // namespace nvfp4
