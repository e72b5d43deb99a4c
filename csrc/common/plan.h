// The seam between kernels and launchers. An architecture turns a Problem into a Plan and launches
// nothing; a launcher decides where the Plan runs and knows no kernel.
#pragma once

#include <cuda_runtime_api.h>

#include <cstring>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/error.h"
#include "common/problem.h"

namespace nvfp4 {

struct Plan {
  const void* kernel = nullptr;  // Null when the output is empty.
  unsigned ctas = 0;
  unsigned ctas_per_cluster = 1;
  unsigned threads = 0;
  unsigned shared_bytes = 0;
  alignas(128) unsigned char params[1152];  // The kernel's only argument.
};

// Plans `problem` for the current device. An empty `config` asks for the best one for the shape.
Plan plan(const Problem& problem, std::string_view config = {});

// The tile configs of this build. Each computes every Problem.
std::vector<std::string> config_names();

template <class Params>
Plan make_plan(void (*kernel)(Params), const Params& params, int64_t ctas,
               unsigned ctas_per_cluster, unsigned threads, unsigned shared_bytes) {
  static_assert(sizeof(Params) <= sizeof(Plan::params));
  require(ctas <= INT32_MAX, "c must fit a grid of 2^31 - 1 CTAs, but needs ", ctas);
  Plan plan{reinterpret_cast<const void*>(kernel), static_cast<unsigned>(ctas), ctas_per_cluster,
            threads, shared_bytes};
  std::memcpy(plan.params, &params, sizeof params);
  return plan;
}

// Raising a kernel's limit takes the host almost a microsecond, so a run of launches does it once.
// A kernel asks for the same amount at every launch.
inline void allow_shared_memory(const Plan& plan) {
  thread_local std::pair<const void*, int> allowed;  // The latest kernel, and its device.
  int device;
  NVFP4_CHECK_CUDA(cudaGetDevice(&device));
  if (allowed == std::pair(plan.kernel, device)) return;
  NVFP4_CHECK_CUDA(cudaFuncSetAttribute(plan.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        plan.shared_bytes));
  allowed = {plan.kernel, device};
}

// Enqueues `plan`. The caller sets where in `launch`, and may add one attribute of its own.
inline void enqueue(const Plan& plan, cudaLaunchConfig_t launch = {},
                    const cudaLaunchAttribute* extra = nullptr) {
  if (!plan.kernel) return;
  if (plan.shared_bytes) allow_shared_memory(plan);
  cudaLaunchAttribute attributes[2] = {};
  launch.attrs = attributes;
  launch.numAttrs = 0;
  if (plan.ctas_per_cluster > 1) {
    cudaLaunchAttribute& cluster = attributes[launch.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {plan.ctas_per_cluster, 1, 1};
  }
  if (extra) attributes[launch.numAttrs++] = *extra;
  launch.gridDim = dim3(plan.ctas);
  launch.blockDim = dim3(plan.threads);
  launch.dynamicSmemBytes = plan.shared_bytes;
  void* arguments[] = {const_cast<unsigned char*>(plan.params)};
  NVFP4_CHECK_CUDA(cudaLaunchKernelExC(&launch, plan.kernel, arguments));
}

}  // namespace nvfp4
