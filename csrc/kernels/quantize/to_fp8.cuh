// Tokens to E4M3 under a factor for each, in the layout of core/tokens_fp8.cuh.
//
// A CTA takes one row, which its threads hold in registers while they agree on the largest
// magnitude. Only a row too long for that is read twice. Rows that one warp can hold go several to
// a CTA, or starting the CTAs would take longer than reading them.
//
// A NaN or an infinity makes the factor one too, and so spoils only its own token's outputs.
#pragma once

#include "core/tokens_fp8.cuh"
#include "kernels/quantize/by_token.cuh"

namespace nvfp4::to_fp8 {

constexpr int kHeldVectors = 2, kShortRows = 8;

struct Params {
  const char* x;
  int64_t x_stride;
  int tokens, k, vectors;  // A row of the result has so many of 16 bytes.
  uint4* to;
  float* factors;
  // If not null, token t goes to the rows places[t * copies] and on, of which -1 is none.
  const int* places;
  int copies;
};

// The 16 values of one vector of the result. Eight neighbouring threads read whole sectors.
template <class Pair>
__device__ Group<Pair> load(const char* row, int k, int vector) {
  uint2 fours[4];
#pragma unroll
  for (int lane = 0; lane < 4; ++lane) {
    const int first = vector / 8 * Fp8::kLineK + Fp8::first_of(vector % 8, lane);
    fours[lane] = first < k ? *reinterpret_cast<const uint2*>(row + 2ll * first) : uint2{};
  }
  return {{{fours[0].x, fours[0].y, fours[1].x, fours[1].y},
           {fours[2].x, fours[2].y, fours[3].x, fours[3].y}}};
}

template <class Pair>
__device__ uint4 rounded(const Group<Pair>& values, float multiplier) {
  const auto two = [&](int i) -> uint32_t {
    const float2 v = widen(values.pairs[i]);
    return __nv_cvt_float2_to_fp8x2({v.x * multiplier, v.y * multiplier}, __NV_SATFINITE,
                                    __NV_E4M3);
  };
  const auto four = [&](int i) { return two(2 * i) | two(2 * i + 1) << 16; };
  return {four(0), four(1), four(2), four(3)};
}

template <class Pair>
__global__ void __launch_bounds__(by_token::kMostThreads) to_fp8_kernel(const Params p) {
  const bool is_short = p.vectors <= 32 * kHeldVectors;
  const int threads = is_short ? 32 : blockDim.x, first = is_short ? threadIdx.x % 32 : threadIdx.x;
  const int token = is_short ? blockIdx.x * kShortRows + threadIdx.x / 32 : blockIdx.x;
  const char* row = p.x + token * p.x_stride;
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  if (token >= p.tokens) return;

  const Group<Pair> held[kHeldVectors] = {load<Pair>(row, p.k, first),
                                          load<Pair>(row, p.k, first + threads)};
  const int rest = first + kHeldVectors * threads;
  float most = ptx::max_nan(amax(held[0]), amax(held[1]));
#pragma unroll 1
  for (int i = rest; i < p.vectors; i += threads) {
    most = ptx::max_nan(most, amax(load<Pair>(row, p.k, i)));
  }
  most = is_short ? __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(most)))
                  : by_token::cta_max(most);
  const float factor = ptx::max_nan(most / kE4m3Max, kLeastTokenFactor);
  const float multiplier = 1.0f / factor;
  const uint4 vectors[kHeldVectors] = {rounded(held[0], multiplier), rounded(held[1], multiplier)};

  for (int copy = 0; copy < p.copies; ++copy) {
    const int place = p.places ? p.places[token * p.copies + copy] : token;
    if (place < 0) continue;
    uint4* to = p.to + int64_t{place} * p.vectors;
    if (first == 0) p.factors[place] = factor;
    for (int i = 0; i < kHeldVectors; ++i) {
      if (first + i * threads < p.vectors) to[first + i * threads] = vectors[i];
    }
#pragma unroll 1
    for (int i = rest; i < p.vectors; i += threads)
      to[i] = rounded(load<Pair>(row, p.k, i), multiplier);
  }
}

// Room for `rows` rows of `k`, and their factors, from `start`.
struct Scratch {
  int64_t row_bytes;
  void* rows;
  float* factors;
  uintptr_t end;

  Scratch(int64_t count, int k, uintptr_t start)
      : row_bytes(Fp8::row_bytes(k)),
        rows(reinterpret_cast<void*>(start)),
        factors(reinterpret_cast<float*>(start + count * row_bytes)),
        end((start + count * (row_bytes + sizeof(float)) + 255) / 256 * 256) {}

  // Makes these the tokens of `p`.
  void feed(ScaledProblem& p) const { p.a = {rows, row_bytes}, p.row_factors = factors; }
};

inline Plan plan(const void* x, int64_t x_stride, FloatType type, int tokens, int k,
                 const Scratch& to, const int* places = nullptr, int copies = 1) {
  const int vectors = to.row_bytes / 16, warps = ceil_div(vectors, 32 * kHeldVectors);
  const int rows = warps == 1 ? kShortRows : 1;
  const Params params{static_cast<const char*>(x),  x_stride,   tokens, k,     vectors,
                      static_cast<uint4*>(to.rows), to.factors, places, copies};
  return make_plan(
      type == FloatType::kBfloat16 ? to_fp8_kernel<__nv_bfloat162> : to_fp8_kernel<__half2>, params,
      ceil_div(tokens, rows), 1, std::min(32 * warps * rows, by_token::kMostThreads), 0);
}

}  // namespace nvfp4::to_fp8
