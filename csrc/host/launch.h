// Runs a Plan.
#pragma once

#include <map>

#include "host/plan.h"

namespace nvfp4 {

// Raising a kernel's limit takes the host almost a microsecond, so a thread does it once.
// A kernel asks for the same amount at every launch.
inline void allow_shared_memory(const Plan& plan) {
  thread_local std::map<std::pair<const void*, int>, unsigned> limits;  // By kernel and device.
  int device;
  NVFP4_CHECK_CUDA(cudaGetDevice(&device));
  unsigned& limit = limits[{plan.kernel, device}];
  if (limit == plan.shared_bytes) return;
  NVFP4_CHECK_CUDA(cudaFuncSetAttribute(plan.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        plan.shared_bytes));
  limit = plan.shared_bytes;
}

// Enqueues `plan`, once it has its workspace. The caller sets where in `launch`, and may add one
// attribute of its own.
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
