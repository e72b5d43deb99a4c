// Chooses a config for a call.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "core/problem.h"
#include "host/config.h"

namespace nvfp4 {

inline Gpu current_gpu() {
  int device;
  Gpu gpu;
  NVFP4_CHECK_CUDA(cudaGetDevice(&device));
  // The tensor-map encoder needs a current context, which a new thread lacks until this call.
  NVFP4_CHECK_CUDA(cudaSetDevice(device));
  NVFP4_CHECK_CUDA(cudaDeviceGetAttribute(&gpu.sms, cudaDevAttrMultiProcessorCount, device));
  NVFP4_CHECK_CUDA(
      cudaDeviceGetAttribute(&gpu.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  return gpu;
}

// C is a Config, or has its name and estimate. An empty name stands for any.
template <class C>
void require_known(const std::vector<C>& configs, std::string_view name) {
  if (name.empty()) return;
  std::string names;
  for (const C& config : configs) {
    if (config.name == name) return;
    names += std::string(config.name) + ", ";
  }
  fail("config must be one of ", names, "but is ", name);
}

struct Choice {
  int config, variant;
};

// Takes the config with the lowest estimate, unless one is named.
template <class C, class P>
Choice choose(const std::vector<C>& configs, const P& p, const Gpu& gpu, std::string_view name) {
  Choice choice;
  double least = INFINITY;
  for (int i = 0; i < int(configs.size()); ++i) {
    if (!name.empty() && name != configs[i].name) continue;
    const auto [us, variant] = configs[i].estimate(p, gpu);
    if (us < least) choice = {i, variant}, least = us;
  }
  require(least < INFINITY, "config must support M, N, K, L = ", p.m, ", ", p.n, ", ", p.k, ", ",
          p.l, ", but ", name.empty() ? "every one" : name, " declines");
  static const char* const print = std::getenv("NVFP4_PRINT_CONFIG");
  if (print && *print == '1') {
    std::fprintf(stderr, "nvfp4_dual_gemm: %dx%dx%dx%d takes %s, estimated at %.1f us\n", p.m, p.n,
                 p.k, p.l, std::string(configs[choice.config].name).c_str(), least);
  }
  return choice;
}

}  // namespace nvfp4
