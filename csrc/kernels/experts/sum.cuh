// Adds up each token's experts, weighted, in the order of the router's choices.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/divisor.cuh"
#include "host/config.h"
#include "kernels/experts/early_reads.cuh"
#include "kernels/experts/workspace.h"
#include "orders/router_weights.cuh"
#include "ptx/cluster.cuh"

namespace nvfp4::experts {

struct SumParams {
  const void* products;  // The down projection's, a row for each pair.
  const int* rows;       // For each pair its row, or -1, if the pairs are sorted.
  ExpertIds ids;
  RouterWeights weights;
  int top, vectors;  // Their rows have so many vectors of 16 bytes.
  Divisor ctas_per_token;
  void* out;
};

inline constexpr int kSumThreads = 128;

template <class T, int kCount>
struct alignas(kCount * sizeof(T)) Vector {
  T at[kCount];
};

// With kEarly it reads the rows and the weights early, and waits only for the products.
template <class Element, class Product, bool kSorted, bool kEarly>
__global__ void __launch_bounds__(kSumThreads) sum_kernel(const SumParams p) {
  constexpr int kAtOnce = 8;  // Loads in flight.
  constexpr int kCount = 16 / sizeof(Product);
  const int token = p.ctas_per_token.quotient(blockIdx.x);
  const int vector = (blockIdx.x - token * p.ctas_per_token.value) * kSumThreads + threadIdx.x;
  ptx::griddepcontrol_launch_dependents();
  kEarly ? begin_early_reads() : ptx::griddepcontrol_wait();
  if (vector >= p.vectors) return;

  float sums[kCount] = {};
  for (int first = 0; first < p.top; first += kAtOnce) {
    // No load is skipped, so that none waits for another. What an absent expert's hold is anything.
    bool present[kAtOnce];
    float weights[kAtOnce];
    int rows[kAtOnce];
    uint4 loaded[kAtOnce];
    const auto load = [&](int i) {
      const int64_t row = max(rows[i], 0);
      loaded[i] = static_cast<const uint4*>(p.products)[row * p.vectors + vector];
    };
    for (int i = 0; i < kAtOnce; ++i) {
      const int pair = token * p.top + min(first + i, p.top - 1);
      rows[i] = kSorted ? p.rows[pair] : pair;
      present[i] = first + i < p.top && (kSorted ? rows[i] : p.ids.expert(pair)) >= 0;
      weights[i] = p.weights.of(pair);
      if (!kEarly) load(i);
    }
    if (kEarly) {
      ptx::griddepcontrol_wait();
      for (int i = 0; i < kAtOnce; ++i) load(i);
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

template <class Element, bool kRounded, bool kEarly>
auto sum_kernel_for(bool sorted) {
  using Product = std::conditional_t<kRounded, Element, float>;
  return sorted ? sum_kernel<Element, Product, true, kEarly>
                : sum_kernel<Element, Product, false, kEarly>;
}

// The products are fp32, or with kRounded of the tokens' type.
template <bool kRounded = false, bool kEarly = false>
Plan plan_sum(const ExpertsCall& call, const Workspace& w, bool sorted) {
  const int vectors = call.k / (kRounded ? 8 : 4), ctas_per_token = ceil_div(vectors, kSumThreads);
  const SumParams params{w.products,
                         w.rows,
                         ids_of(call),
                         {call.weights, call.weight_type},
                         call.top,
                         vectors,
                         Divisor(ctas_per_token),
                         call.out};
  const bool bfloat16 = call.x_type == FloatType::kBfloat16;
  return make_plan(bfloat16 ? sum_kernel_for<__nv_bfloat16, kRounded, kEarly>(sorted)
                            : sum_kernel_for<__half, kRounded, kEarly>(sorted),
                   params, int64_t{call.tokens} * ctas_per_token, 1, kSumThreads, 0);
}

// After a launch that allows early reads. A small grid would crowd onto the first SMs that it left,
// so each CTA takes shared memory that it does not use, and only three fit an SM.
inline Plan plan_early_sum(const ExpertsCall& call, const Workspace& w, bool sorted,
                           const Gpu& gpu) {
  constexpr unsigned kCtasPerSm = 3;
  Plan plan = plan_sum</*kRounded=*/false, /*kEarly=*/true>(call, w, sorted);
  if (plan.ctas <= kCtasPerSm * gpu.sms) plan.shared_bytes = gpu.shared_bytes / (kCtasPerSm + 1);
  return plan;
}

}  // namespace nvfp4::experts
