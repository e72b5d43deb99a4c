// Stands in for ptx/wgmma.cuh, so that the emulator can run the rest of the Hopper kernel as it is.
// Operand layouts follow the PTX ISA's "Register Fragments" and "Shared Memory Matrix Layout".
#pragma once

#include <cuda_fp16.h>

#include <type_traits>

#include "ptx/memory.cuh"

namespace nvfp4::ptx {

__device__ constexpr uint64_t wgmma_descriptor(uint32_t address) {
  return (address & 0x3FFFF) / 16;
}

// What each thread's last wgmma read, in the two groups committed last.
struct Reads {
  uint32_t open, newest, older;
};
constexpr int kMostCtas = 512, kMostThreads = 1024;
__device__ Reads reads[kMostCtas][kMostThreads];
__device__ inline Reads& my_reads() { return reads[blockIdx.x][threadIdx.x]; }

__device__ inline uint32_t load_word(uint32_t address) {
  uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

#define NVFP4_MMA(types)                                                                    \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." types                               \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"       \
               : "+f"(d[4 * i]), "+f"(d[4 * i + 1]), "+f"(d[4 * i + 2]), "+f"(d[4 * i + 3]) \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(low), "r"(high))

// A warp's part of a wgmma is one mma.sync for each 8 rows of b, with the same fragments.
template <class Element, int kSums, class Convert>
__device__ void wgmma_of(float (&d)[kSums], uint4 a, uint64_t b, Convert convert) {
  extern __shared__ uint8_t anything[];
  const uint32_t rows = my_reads().open = (shared_address(anything) & ~0x3FFFF) + b * 16;
  const uint32_t row = threadIdx.x % 32 / 4;
  const uint32_t swizzled = ((rows + row * 128) ^ row * 16) + threadIdx.x % 4 * 4;
#pragma unroll
  for (int i = 0; i < kSums / 4; ++i) {
    const uint32_t low = convert(load_word(swizzled + i * 1024)),
                   high = convert(load_word((swizzled ^ 16) + i * 1024));
    if constexpr (std::is_same_v<Element, __half>) {
      NVFP4_MMA("f16.f16");
    } else {
      NVFP4_MMA("bf16.bf16");
    }
  }
}

#undef NVFP4_MMA

template <class Element, int kSums>
__device__ void wgmma(float (&d)[kSums], uint4 a, uint64_t b) {
  wgmma_of<Element>(d, a, b, [](uint32_t word) { return word; });
}

__device__ inline void wgmma_commit_group() {
  my_reads() = {0, my_reads().open, my_reads().newest};
}

// A real wgmma may read shared memory right up to the wait for it, so this one reads once more.
template <int kPending>
__device__ void wgmma_wait_group() {
  Reads& mine = my_reads();
  if (const uint32_t address = kPending ? mine.older : mine.newest) load_word(address);
  if (!kPending) mine = {};
  __syncwarp();
}

__device__ inline void wgmma_fence() {}

template <int kCount>
__device__ void pin_registers(float (&)[kCount]) {}

}  // namespace nvfp4::ptx
