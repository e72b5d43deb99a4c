// Memory accesses, fences and CTA barriers. A shared address is always a uint32_t.
// PTX ISA, "Data Movement and Conversion Instructions", "stmatrix", "membar / fence" and "bar".
// https://docs.nvidia.com/cuda/parallel-thread-execution/#cache-operators
#pragma once

#include <cstdint>

namespace nvfp4::ptx {

// L2 eviction priorities, encoded as in CUTLASS's TMA::CacheHintSm90. They never change a result.
enum class CachePolicy : uint64_t {
  kEvictNormal = 0x1000'0000'0000'0000,
  kEvictFirst = 0x12F0'0000'0000'0000,
};

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Emits nothing. It keeps the compiler from computing `v` any later.
__device__ inline uint4 pinned(uint4 v) {
  asm volatile("" : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w));
  return v;
}

__device__ inline uint32_t ld_shared_u16(uint32_t address) {
  uint32_t value;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
  return value;
}

__device__ inline uint4 ld_shared_v4(uint32_t address) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

// Stores four 8x8 matrices of 16-bit values. Lane i gives the address of row i % 8 of matrix i / 8.
__device__ inline void stmatrix_x4(uint32_t row_address, uint4 v) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(row_address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

__device__ inline void st_release_gpu(uint64_t* flag, uint64_t value) {
  asm volatile("st.release.gpu.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}

__device__ inline uint64_t ld_acquire_gpu(const uint64_t* flag) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

// Makes this thread's ordinary shared stores visible to TMA and the tensor cores.
__device__ inline void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Barrier 0 belongs to __syncthreads.
__device__ inline void bar_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}

__device__ inline void bar_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}

}  // namespace nvfp4::ptx
