// What the test kernels share. They use nothing from csrc/, so a mistake there cannot hide here.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "emulator_entry.h"

using u8 = uint8_t;
using u32 = uint32_t;
using u64 = uint64_t;

#define PTX(...) asm volatile(__VA_ARGS__ : "memory")

__device__ inline u32 shared_address(const void* p) { return __cvta_generic_to_shared(p); }

__device__ inline u32 in_cta(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

__device__ inline void cluster_sync() { PTX("barrier.cluster.arrive; barrier.cluster.wait;" ::); }
__device__ inline void proxy_fence() { PTX("fence.proxy.async;" ::); }

__device__ inline void init(u32 mbarrier, u32 count) {
  PTX("mbarrier.init.shared.b64 [%0], %1;" ::"r"(mbarrier), "r"(count));
}

__device__ inline void arrive(u32 mbarrier, u32 bytes = 0) {
  PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(mbarrier), "r"(bytes));
}

__device__ inline bool try_wait(u32 mbarrier, u32 parity) {
  u32 done;
  PTX("{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [%1], %2;"
      "selp.u32 %0, 1, 0, p; }" : "=r"(done) : "r"(mbarrier),
      "r"(parity));
  return done;
}

__device__ inline void wait(u32 mbarrier, u32 parity = 0) {
  while (!try_wait(mbarrier, parity)) continue;
}

__device__ inline void bulk_load(u32 to, const void* from, u32 bytes, u32 mbarrier) {
  PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(mbarrier));
}

__device__ inline void bulk_store(void* to, u32 from, u32 bytes) {
  PTX("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from),
      "r"(bytes));
}

__device__ inline void finish_stores() {
  PTX("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::);
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), u32 ctas, u32 cluster, u32 threads, u32 shared_bytes,
            Arguments... arguments) {
  cudaLaunchAttribute attribute = {cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {cluster, 1, 1};
  const cudaLaunchConfig_t config = {ctas, threads, shared_bytes, nullptr, &attribute, 1};
  cudaLaunchKernelEx(&config, kernel, arguments...);
}

// The tests give an input, a host array of settings and an output.
template <class Input, class Settings, class Output>
void call(void (*probe)(Input*, Settings*, Output*), const emu::Arguments& in) {
  probe(in.pointer<Input>("a"), in.pointer<Settings>("settings"), in.pointer<Output>("c"));
}
#define ENTRY(...)                                                         \
  void probe_entry(__VA_ARGS__);                                           \
  void emulator_entry(const emu::Arguments& in) { call(probe_entry, in); } \
  void probe_entry(__VA_ARGS__)
