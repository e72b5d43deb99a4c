// Where a thread is in its warp, cluster and grid, and the barriers among those.
// PTX ISA, "Parallel Synchronization and Communication Instructions", "mapa" and "st.async".
// https://docs.nvidia.com/cuda/parallel-thread-execution/#parallel-synchronization-and-communication-instructions-barrier-cluster
#pragma once

#include <cstdint>

namespace nvfp4::ptx {

// True in one lane of a converged warp, the same one each time.
__device__ inline bool elect_sync() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// The shuffle tells ptxas that the result is uniform, so what follows can use uniform registers.
__device__ inline int warp_index() { return __shfl_sync(0xffffffff, threadIdx.x / 32, 0); }

// threadIdx.x, read anew, so that nothing made from it holds a register through a loop.
__device__ inline uint32_t fresh_tid() {
  uint32_t tid;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(tid));
  return tid;
}

// The same place as `address`, in the shared memory of the cluster's CTA `rank`.
__device__ inline uint32_t mapa(uint32_t address, uint32_t rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Stores into another CTA, and credits the 16 bytes to a barrier there. Both addresses are mapped.
__device__ inline void st_async_v4(uint32_t address, float4 v, uint32_t barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
      :
      : "r"(address), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(barrier)
      : "memory");
}

__device__ inline void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

__device__ inline void cluster_wait() {
  asm volatile("barrier.cluster.wait.acquire.aligned;" ::: "memory");
}

// These two do nothing unless the launcher asked for a programmatic dependent launch.
// Before sm_90 there is no such launch.
__device__ inline void griddepcontrol_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void griddepcontrol_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace nvfp4::ptx
