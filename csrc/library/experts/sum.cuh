// Adds up each token's experts, weighted, in the order of the router's choices.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/divisor.cuh"
#include "library/experts/layer.h"
#include "ptx/cluster.cuh"

namespace nvfp4::experts {

struct SumParams {
  const float4* products;  // The down projection's, a row for each pair.
  const int* rows;         // For each pair its row, or -1.
  const void* weights;
  WeightType weight_type;
  int top, vectors;  // A row has so many vectors of 4.
  Divisor ctas_per_token;
  void* out;
};

inline constexpr int kSumThreads = 128;

__device__ inline float weight_of(const SumParams& p, int pair) {
  if (p.weight_type == WeightType::kFloat32) return static_cast<const float*>(p.weights)[pair];
  const uint16_t bits = static_cast<const uint16_t*>(p.weights)[pair];
  return p.weight_type == WeightType::kFloat16 ? __half2float(__ushort_as_half(bits))
                                               : __bfloat162float(__ushort_as_bfloat16(bits));
}

template <class Element>
__global__ void __launch_bounds__(kSumThreads) sum_kernel(const SumParams p) {
  constexpr int kAtOnce = 8;  // Loads in flight.
  const int token = p.ctas_per_token.quotient(blockIdx.x);
  const int vector = (blockIdx.x - token * p.ctas_per_token.value) * kSumThreads + threadIdx.x;
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  if (vector >= p.vectors) return;

  float4 sum = {};
  for (int first = 0; first < p.top; first += kAtOnce) {
    int rows[kAtOnce];
    float weights[kAtOnce];
    float4 v[kAtOnce] = {};
    for (int i = 0; i < kAtOnce; ++i) {
      const int pair = token * p.top + min(first + i, p.top - 1);
      rows[i] = first + i < p.top ? p.rows[pair] : -1;
      weights[i] = weight_of(p, pair);
    }
    for (int i = 0; i < kAtOnce; ++i) {
      if (rows[i] >= 0) v[i] = p.products[int64_t{rows[i]} * p.vectors + vector];
    }
    for (int i = 0; i < kAtOnce; ++i) {
      const float w = rows[i] >= 0 ? weights[i] : 0;  // An absent expert's weight may be anything.
      sum = {fmaf(w, v[i].x, sum.x), fmaf(w, v[i].y, sum.y), fmaf(w, v[i].z, sum.z),
             fmaf(w, v[i].w, sum.w)};
    }
  }
  struct alignas(8) Vector {
    Element x, y, z, w;
  };
  static_cast<Vector*>(p.out)[int64_t{token} * p.vectors + vector] = {sum.x, sum.y, sum.z, sum.w};
}

template <class Element>
Plan plan_sum(const ExpertLayer& layer, const float* products, const int* rows) {
  const int vectors = layer.k / 4, ctas_per_token = ceil_div(vectors, kSumThreads);
  const SumParams params{reinterpret_cast<const float4*>(products),
                         rows,
                         layer.weights,
                         layer.weight_type,
                         layer.top,
                         vectors,
                         Divisor(ctas_per_token),
                         layer.out};
  return make_plan(sum_kernel<Element>, params, int64_t{layer.tokens} * ctas_per_token, 1,
                   kSumThreads, 0);
}

}  // namespace nvfp4::experts
