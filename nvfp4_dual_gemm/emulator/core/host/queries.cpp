// The runtime's answers about the GPU, and about how a kernel fits it.
#include <cstdio>

#include "host/device.h"

using namespace emu;

namespace {

const Gpu& gpu() { return device().session.options.gpu; }

int attribute_value(cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrMultiProcessorCount:
      return gpu().sms;
    case cudaDevAttrComputeCapabilityMajor:
      return gpu().arch / 10;
    case cudaDevAttrComputeCapabilityMinor:
      return gpu().arch % 10;
    case cudaDevAttrWarpSize:
      return 32;
    case cudaDevAttrMaxThreadsPerBlock:
      return 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return gpu().threads_per_sm;
    case cudaDevAttrMaxRegistersPerMultiprocessor:
      return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return kDefaultSharedBytes;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return gpu().shared_bytes;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return gpu().shared_bytes + kSharedBase;
    case cudaDevAttrReservedSharedMemoryPerBlock:
      return kSharedBase;
    case cudaDevAttrL2CacheSize:
      return gpu().l2_bytes;
    case cudaDevAttrClusterLaunch:
      return gpu().has_clusters();
    default:
      fault("unsupported", "the device attribute ", attribute, " is unknown");
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int* ordinal) { return *ordinal = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int ordinal) { return ordinal ? cudaErrorInvalidDevice : cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return guarded([&] { *value = attribute_value(attribute); });
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  cudaDeviceProp& p = *properties = {};
  std::snprintf(p.name, sizeof p.name, "%s", gpu().name);
  p.major = attribute_value(cudaDevAttrComputeCapabilityMajor);
  p.minor = attribute_value(cudaDevAttrComputeCapabilityMinor);
  p.warpSize = attribute_value(cudaDevAttrWarpSize);
  p.multiProcessorCount = attribute_value(cudaDevAttrMultiProcessorCount);
  p.maxThreadsPerBlock = attribute_value(cudaDevAttrMaxThreadsPerBlock);
  p.maxThreadsPerMultiProcessor = attribute_value(cudaDevAttrMaxThreadsPerMultiProcessor);
  p.regsPerMultiprocessor = attribute_value(cudaDevAttrMaxRegistersPerMultiprocessor);
  p.sharedMemPerBlock = attribute_value(cudaDevAttrMaxSharedMemoryPerBlock);
  p.sharedMemPerBlockOptin = attribute_value(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  p.sharedMemPerMultiprocessor = attribute_value(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  p.l2CacheSize = attribute_value(cudaDevAttrL2CacheSize);
  p.clusterLaunch = attribute_value(cudaDevAttrClusterLaunch);
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* ctas, const void* stub,
                                                                   int threads, size_t shared_bytes,
                                                                   unsigned) {
  return guarded([&] {
    const Kernel& kernel = device().kernel(stub);
    *ctas = ctas_per_sm(gpu(), Program(*kernel.module, kernel.name), threads, shared_bytes);
  });
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* ctas, const void* stub, int threads,
                                                          size_t shared_bytes) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(ctas, stub, threads, shared_bytes,
                                                                0);
}
cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, const void* stub,
                                           const cudaLaunchConfig_t* config) {
  return guarded([&] {
    const Kernel& kernel = device().kernel(stub);
    const Program program(*kernel.module, kernel.name);
    *clusters = describe_launch(*config, program).concurrent_clusters();
  });
}

}  // extern "C"
#pragma GCC visibility pop
