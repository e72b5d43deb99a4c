// Adds up each token's experts, weighted, in the order of the router's choices.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/divisor.cuh"
#include "host/plan.h"
#include "kernels/experts/workspace.h"
#include "ptx/cluster.cuh"

namespace nvfp4::experts {

struct SumParams {
  const void* products;  // The down projection's, a row for each pair.
  const int* rows;       // For each pair its row, or -1, if the pairs are sorted.
  ExpertIds ids;
  const void* weights;
  FloatType weight_type;
  int top, vectors;  // Their rows have so many vectors of 16 bytes.
  Divisor ctas_per_token;
  void* out;
};

inline constexpr int kSumThreads = 128;

// Has no branch, so that several can be in flight. Halves of an fp32 are read apart.
__device__ inline float weight_of(const SumParams& p, int pair) {
  const bool wide = p.weight_type == FloatType::kFloat32;
  const auto* halves = static_cast<const uint16_t*>(p.weights) + (pair << wide);
  const uint32_t low = halves[0], high = halves[wide];
  const float fp16 = __half2float(__ushort_as_half(low));
  return p.weight_type == FloatType::kFloat16 ? fp16 : __uint_as_float(high << 16 | low * wide);
}

template <class T, int kCount>
struct alignas(kCount * sizeof(T)) Vector {
  T at[kCount];
};

template <class Element, class Product, bool kSorted>
__global__ void __launch_bounds__(kSumThreads) sum_kernel(const SumParams p) {
  constexpr int kAtOnce = 8;  // Loads in flight.
  constexpr int kCount = 16 / sizeof(Product);
  const int token = p.ctas_per_token.quotient(blockIdx.x);
  const int vector = (blockIdx.x - token * p.ctas_per_token.value) * kSumThreads + threadIdx.x;
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  if (vector >= p.vectors) return;

  float sums[kCount] = {};
  for (int first = 0; first < p.top; first += kAtOnce) {
    // No load is skipped, so that none waits for another. What an absent expert's hold is anything.
    bool present[kAtOnce];
    float weights[kAtOnce];
    uint4 loaded[kAtOnce];
    for (int i = 0; i < kAtOnce; ++i) {
      const int pair = token * p.top + min(first + i, p.top - 1);
      const int row = kSorted ? p.rows[pair] : pair;
      present[i] = first + i < p.top && (kSorted ? row : p.ids.expert(pair)) >= 0;
      weights[i] = weight_of(p, pair);
      loaded[i] = static_cast<const uint4*>(p.products)[int64_t{max(row, 0)} * p.vectors + vector];
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float weight = present[i] ? weights[i] : 0;
      const uint4 bits = present[i] ? loaded[i] : uint4{};
      const auto& v = reinterpret_cast<const Vector<Product, kCount>&>(bits);
      for (int j = 0; j < kCount; ++j) sums[j] = fmaf(weight, v.at[j], sums[j]);
    }
  }
  Vector<Element, kCount> out;
  for (int j = 0; j < kCount; ++j) out.at[j] = sums[j];
  static_cast<decltype(out)*>(p.out)[int64_t{token} * p.vectors + vector] = out;
}

template <class Element, bool kRounded>
auto sum_kernel_for(bool sorted) {
  using Product = std::conditional_t<kRounded, Element, float>;
  return sorted ? sum_kernel<Element, Product, true> : sum_kernel<Element, Product, false>;
}

// The products are fp32, or with kRounded of the tokens' type.
template <bool kRounded = false>
Plan plan_sum(const ExpertsCall& call, const Workspace& w, bool sorted) {
  const int vectors = call.k / (kRounded ? 8 : 4), ctas_per_token = ceil_div(vectors, kSumThreads);
  const SumParams params{w.products,       w.rows,   ids_of(call), call.weights,
                         call.weight_type, call.top, vectors,      Divisor(ctas_per_token),
                         call.out};
  const bool bfloat16 = call.x_type == FloatType::kBfloat16;
  return make_plan(bfloat16 ? sum_kernel_for<__nv_bfloat16, kRounded>(sorted)
                            : sum_kernel_for<__half, kRounded>(sorted),
                   params, int64_t{call.tokens} * ctas_per_token, 1, kSumThreads, 0);
}

}  // namespace nvfp4::experts
