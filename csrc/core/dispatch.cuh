// Chooses a config for a call, and plans it for the current device.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "core/config.h"
#include "core/zero_fill.cuh"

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

// Null for an empty name. C is a Config, or has its name, supports and estimate_us.
template <class C>
const C* config_named(const std::vector<C>& configs, std::string_view name) {
  if (name.empty()) return nullptr;
  for (const C& config : configs) {
    if (config.name == name) return &config;
  }
  std::string names;
  for (const C& config : configs) names += std::string(config.name) + ", ";
  fail("config must be one of ", names, "but is ", name);
}

// Takes the config with the lowest estimate, unless one is given.
template <class C, class P>
const C& choose(const std::vector<C>& configs, const P& p, const Gpu& gpu, const C* given) {
  const C* best = nullptr;
  double least = 0;
  for (const C& config : configs) {
    if ((given && given != &config) || !config.supports(p, gpu)) continue;
    const double us = config.estimate_us(p, gpu);
    if (!best || us < least) best = &config, least = us;
  }
  require(best, "config must support M, N, K, L = ", p.m, ", ", p.n, ", ", p.k, ", ", p.l, ", but ",
          given ? given->name : "every one", " declines");
  static const char* const print = std::getenv("NVFP4_PRINT_CONFIG");
  if (print && *print == '1') {
    std::fprintf(stderr, "nvfp4_dual_gemm: %dx%dx%dx%d takes %s, estimated at %.1f us\n", p.m, p.n,
                 p.k, p.l, std::string(best->name).c_str(), least);
  }
  return *best;
}

template <class P>
Plan dispatch(const Configs<P>& configs, const P& p, std::string_view name = {}) {
  const Config<P>* given = config_named(configs, name);
  if (p.m == 0 || p.n == 0 || p.l == 0) return {};
  if (p.k == 0) return plan_zero_fill(p);
  const Gpu gpu = current_gpu();
  return choose(configs, p, gpu, given).plan(p, gpu);
}

}  // namespace nvfp4
