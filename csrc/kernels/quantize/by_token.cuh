// Tokens to NVFP4 under a factor for each token, so that no token's size affects another.
//
// A CTA takes one row, which its threads hold in registers while they agree on the largest
// magnitude. Only a row too long for that is read twice. The grid covers the scales' padding too.
#pragma once

#include <algorithm>

#include "core/encode.cuh"
#include "host/plan.h"
#include "kernels/quantize/rows.h"
#include "ptx/cluster.cuh"

namespace nvfp4::by_token {

constexpr int kMostThreads = 1024;
constexpr int kHeldGroups = 4;

// Up to this many rows cannot fill a GPU, so each is spread over as many threads as it has groups.
constexpr int kFewRows = 256;

struct Params {
  Rows x;
  const float *fixed1, *fixed2;
  uint2* codes;
  uint32_t* scales;
  float* row_factors;
};

// Infinities and NaNs are passed over, as they have no bearing on how to scale the rest.
template <class Pair>
__device__ Pair finite_amax(Pair most, const Group<Pair>& group) {
#pragma unroll
  for (const Pair pair : group.pairs) {
    // x * 0 + x is NaN unless x is finite, and this maximum ignores NaN.
    most = __hmax2(most, __habs2(__hfma2(pair, Pair{}, pair)));
  }
  return most;
}

// Floats that are not negative are ordered as their bits are.
__device__ inline float cta_max(float value) {
  __shared__ uint32_t of_warp[kMostThreads / 32];
  const uint32_t lane = threadIdx.x % 32, most = __reduce_max_sync(~0u, __float_as_uint(value));
  if (lane == 0) of_warp[threadIdx.x / 32] = most;
  __syncthreads();
  return __uint_as_float(__reduce_max_sync(~0u, lane < blockDim.x / 32 ? of_warp[lane] : 0));
}

// A row's four scales in one block are a word.
struct RowScales {
  uint32_t* first;
  int blocks;

  __device__ RowScales(void* scales, int row, int k)
      : blocks((k / kGroupK + kGroupsPerBlock - 1) / kGroupsPerBlock) {
    first = static_cast<uint32_t*>(scales) + scale_word_offset(row) / 4 +
            row / kScaleBlockRows * kBlockWords * blocks;
  }

  __device__ uint32_t& word(int block) const { return first[block * kBlockWords]; }
  __device__ void clear() const {
    for (int i = threadIdx.x; i < blocks; i += blockDim.x) word(i) = 0;
  }

 private:
  static constexpr int64_t kBlockWords = kScaleBlockBytes / 4;
};

// The whole CTA takes the k values at `start`. They get the factor `fixed()` if that is positive.
template <class Pair, class Fixed>
__device__ void quantize_row(const char* start, int k, Fixed fixed, uint2* codes,
                             float* row_factors, int row, RowScales scales) {
  const int groups = k / kGroupK, threads = blockDim.x;
  const auto load = [&](int group) {
    const uint4* from = reinterpret_cast<const uint4*>(start) + 2 * group;
    return group < groups ? Group<Pair>{{from[0], from[1]}} : Group<Pair>{};
  };
  const int first = threadIdx.x;
  const Group<Pair> held[kHeldGroups] = {load(first), load(first + threads),
                                         load(first + 2 * threads), load(first + 3 * threads)};

  float factor = fixed();
  if (!(factor > 0)) {
    Pair most{};
#pragma unroll
    for (const Group<Pair>& group : held) most = finite_amax(most, group);
#pragma unroll 1
    for (int group = first + kHeldGroups * threads; group < groups; group += threads) {
      most = finite_amax(most, load(group));
    }
    const float2 halves = widen(most);
    factor = cta_max(fmaxf(halves.x, halves.y)) / (kE2m1Max * kE4m3Max);
  }
  factor = fmaxf(factor, kLeastTokenFactor);
  const float inverse = 1.0f / factor;
  if (threadIdx.x == 0) row_factors[row] = factor;

  // A warp takes part as a whole or not at all, for the sake of the shuffles.
  const auto is_warp_busy = [&](int group) { return group / 32 * 32 < groups; };
  const auto store = [&](int group, const Group<Pair>& values) {
    const EncodedGroup encoded = encode(values, factor, inverse, kE4m3Min);
    if (group < groups) codes[int64_t{row} * groups + group] = encoded.codes;
    uint32_t word = group < groups ? encoded.scale << 8 * (group % kGroupsPerBlock) : 0;
    word |= __shfl_xor_sync(~0u, word, 1);
    word |= __shfl_xor_sync(~0u, word, 2);
    if (group < groups && group % kGroupsPerBlock == 0) {
      scales.word(group / kGroupsPerBlock) = word;
    }
  };
  int group = first;
#pragma unroll
  for (int i = 0; i < kHeldGroups; ++i, group += threads) {
    if (is_warp_busy(group)) store(group, held[i]);
  }
#pragma unroll 1
  for (; is_warp_busy(group); group += threads) store(group, load(group));
}

template <class Pair>
__global__ void __launch_bounds__(kMostThreads) quantize_tokens_kernel(const Params p) {
  const int row = blockIdx.x;
  const RowScales scales(p.scales, row, p.x.k);
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  if (row >= p.x.rows) return scales.clear();
  const char* start = static_cast<const char*>(p.x.data) + row * p.x.row_stride_bytes;
  const auto fixed = [&] { return fmaxf(p.fixed1 ? *p.fixed1 : 0, p.fixed2 ? *p.fixed2 : 0); };
  quantize_row<Pair>(start, p.x.k, fixed, p.codes, p.row_factors, row, scales);
}

inline Plan plan(const QuantizeCall& call) {
  const int groups_per_warp = call.rows <= kFewRows ? 32 : 32 * kHeldGroups;
  const int warps = ceil_div(std::max(call.k / kGroupK, 1), groups_per_warp);
  const bool bfloat16 = call.x_type == FloatType::kBfloat16;
  const Params params{Rows(call),
                      call.factor1,
                      call.factor2,
                      static_cast<uint2*>(call.codes),
                      static_cast<uint32_t*>(call.scales),
                      call.row_factors};
  return make_plan(
      bfloat16 ? quantize_tokens_kernel<__nv_bfloat162> : quantize_tokens_kernel<__half2>, params,
      ceil_div(call.rows, kScaleBlockRows) * kScaleBlockRows, 1, std::min(32 * warps, kMostThreads),
      0);
}

}  // namespace nvfp4::by_token
