// The arithmetic of quantisation: 16 values to one E4M3 scale and 16 E2M1 codes.
//
// It is torchao's, operation for operation, since any other order moves some ties:
//   scale = e4m3(clamp(amax / 6 / global_scale, least, 448))
//   code  = e2m1(x * (1 / global_scale / scale))
// Every step rounds to nearest even in fp32. The library's arithmetic.py says it in torch.
// torchao's least scale is 2^-6. ModelOpt's, which the layers use, is 2^-9.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp4.h>
#include <cuda_fp8.h>

#include <cmath>
#include <cstdint>
#include <cstring>

#include "core/features.h"
#include "core/format.h"

namespace nvfp4 {

inline constexpr int kGroupK = 16;
inline constexpr int kGroupsPerBlock = kScaleBlockK / kGroupK;
inline constexpr float kE2m1Max = 6.0f;
inline constexpr float kE4m3Min = 0x1p-9f;
inline constexpr float kE4m3MinNormal = 0x1p-6f;
inline constexpr float kE4m3Max = 448.0f;
inline constexpr uint32_t kE4m3Nan = 0x7F;
inline constexpr float kLeastTokenFactor = 0x1p-110f;  // Keeps 1 / factor / scale finite.

// The values that share a scale. Pair is __half2 or __nv_bfloat162.
template <class Pair>
union Group {
  uint4 vectors[2];
  Pair pairs[kGroupK / 2];
};

struct EncodedGroup {
  uint2 codes;
  uint32_t scale;
};

__device__ inline float2 widen(__half2 pair) { return __half22float2(pair); }

// One instruction fewer than __bfloat1622float2.
__device__ inline float2 widen(__nv_bfloat162 pair) {
  uint32_t bits;
  memcpy(&bits, &pair, sizeof bits);
  return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xFFFF0000)};
}

// The largest magnitude, or NaN if there is one.
template <class Pair>
__device__ float amax(const Group<Pair>& group) {
  Pair most = __habs2(group.pairs[0]);
#pragma unroll
  for (int i = 1; i < kGroupK / 2; ++i) most = __hmax2_nan(most, __habs2(group.pairs[i]));
  return widen(__hmax2_nan(most, __lowhigh2highlow(most))).x;
}

// Only Blackwell has a conversion to E2M1. But code as a function of magnitude is concave, in three
// straight pieces, so it is the least of three lines. Adding 2^23 rounds each to an integer in the
// low bits, and the offsets are even, so ties go to even codes.
__device__ inline uint32_t e2m1_magnitude(float value) {
  constexpr float kRound = 0x1p23f;
  const float size = fminf(fabsf(value), kE2m1Max);
  return __vimin3_u32(__float_as_uint(fmaf(size, 2.0f, kRound)),
                      __float_as_uint(fmaf(size, 1.0f, kRound + 2)),
                      __float_as_uint(fmaf(size, 0.5f, kRound + 4))) -
         __float_as_uint(kRound);
}

// The codes of four pairs times `multiplier`, the first in the lowest nibble.
template <class Pair>
__device__ uint32_t e2m1x8(const Pair* pairs, float multiplier) {
  uint32_t codes = 0, top_nibbles = 0;
#pragma unroll
  for (int i = 3; i >= 0; --i) {
    const float2 pair = widen(pairs[i]);
    const float low = pair.x * multiplier, high = pair.y * multiplier;
#if NVFP4_HAS_FP4
    codes += uint32_t{__nv_cvt_float2_to_fp4x2({low, high}, __NV_E2M1, cudaRoundNearest)} << 8 * i;
#else
    codes += (e2m1_magnitude(low) << 8 * i) + (e2m1_magnitude(high) << (8 * i + 4));
    top_nibbles = __funnelshift_l(__float_as_uint(high), top_nibbles, 4);
    top_nibbles = __funnelshift_l(__float_as_uint(low), top_nibbles, 4);
#endif
  }
  return codes | (top_nibbles & 0x88888888);  // The signs, where they are not in yet.
}

template <class Pair>
__device__ EncodedGroup encode(const Group<Pair>& group, float global_scale, float inverse_global,
                               float least) {
  const float wanted = amax(group) / kE2m1Max / global_scale;
  // The conversion saturates at 448. A NaN passes through both it and the comparison.
  const __nv_fp8_e4m3 scale(wanted < least ? least : wanted);
  const float multiplier = inverse_global / static_cast<float>(scale);
  const uint2 codes{e2m1x8(group.pairs, multiplier), e2m1x8(group.pairs + 4, multiplier)};

  // False for a group that holds a NaN, and wherever the global scale is unusable.
  const bool usable = multiplier > 0.0f && multiplier < INFINITY;
  return usable ? EncodedGroup{codes, scale.__x} : EncodedGroup{{}, kE4m3Nan};
}

}  // namespace nvfp4
