// K = 0: both sums are empty, so every output is zero.
#pragma once

#include <algorithm>

#include "core/problem.h"
#include "host/plan.h"
#include "ptx/cluster.cuh"

namespace nvfp4 {

struct ZeroFillParams {
  uint4* c;
  int64_t vectors;
};

static __global__ void zero_fill_kernel(const ZeroFillParams params) {
  ptx::griddepcontrol_wait();
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < params.vectors; i += threads) {
    params.c[i] = {};
  }
}

static Plan plan_zero_fill(const Problem& p) {
  constexpr int kThreads = 256, kMostCtas = 1024;
  const ZeroFillParams params{static_cast<uint4*>(p.c), int64_t{p.l} * p.m * (p.n / 8)};
  const int64_t ctas = std::min<int64_t>(params.vectors / kThreads + 1, kMostCtas);
  return make_plan(zero_fill_kernel, params, ctas, 1, kThreads, 0);
}

}  // namespace nvfp4
