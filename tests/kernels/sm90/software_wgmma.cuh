// Stands in for ptx/wgmma.cuh, so that the emulator can run the rest of the Hopper kernel as it is.
// Operand layouts follow the PTX ISA's "Register Fragments" and "Shared Memory Matrix Layout".
#pragma once

#include <cuda_fp16.h>

#include "ptx/memory.cuh"

namespace nvfp4::ptx {

__device__ constexpr uint64_t wgmma_descriptor(uint32_t address) {
  return (address & 0x3FFFF) / 16;
}

// What each thread's last wgmma read, in the two groups committed last.
struct Reads {
  uint32_t open, newest, older;
};
constexpr int kMostCtas = 128, kMostThreads = 640;
__device__ Reads reads[kMostCtas][kMostThreads];
__device__ inline Reads& my_reads() { return reads[blockIdx.x][threadIdx.x]; }

__device__ inline float dot(uint32_t x, uint32_t y) {
  const float2 a = __half22float2(reinterpret_cast<const half2&>(x));
  const float2 b = __half22float2(reinterpret_cast<const half2&>(y));
  return a.x * b.x + a.y * b.y;
}

__device__ __noinline__ void multiply_now(float* d, int sums, uint4 a, uint32_t b) {
  const int lane = threadIdx.x % 32;
  uint4 quad[4];
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    const auto from = [&](uint32_t x) { return __shfl_sync(0xffffffff, x, c, 4); };
    quad[c] = {from(a.x), from(a.y), from(a.z), from(a.w)};
  }
#pragma unroll 1
  for (int i = 0; i < sums / 2; ++i) {
    const int row = i / 2 * 8 + lane % 4 * 2 + i % 2;
    const uint32_t swizzled = (b + row * 128) ^ row % 8 * 16;
    const uint4 low = ld_shared_v4(swizzled), high = ld_shared_v4(swizzled ^ 16);
    const uint32_t lows[] = {low.x, low.y, low.z, low.w},
                   highs[] = {high.x, high.y, high.z, high.w};
    float first = 0, second = 0;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      first += dot(quad[c].x, lows[c]) + dot(quad[c].z, highs[c]);
      second += dot(quad[c].y, lows[c]) + dot(quad[c].w, highs[c]);
    }
    d[i / 2 * 4 + i % 2] += first;
    d[i / 2 * 4 + i % 2 + 2] += second;
  }
}

template <int kSums>
__device__ void wgmma(float (&d)[kSums], uint4 a, uint64_t b) {
  extern __shared__ uint8_t anything[];
  my_reads().open = (shared_address(anything) & ~0x3FFFF) + b * 16;
  multiply_now(d, kSums, a, my_reads().open);
}

__device__ inline void wgmma_commit_group() {
  my_reads() = {0, my_reads().open, my_reads().newest};
}

// A real wgmma may read shared memory right up to the wait for it, so this one reads once more.
template <int kPending>
__device__ void wgmma_wait_group() {
  Reads& mine = my_reads();
  if (const uint32_t address = kPending ? mine.older : mine.newest) ld_shared_b32(address);
  if (!kPending) mine = {};
  __syncwarp();
}

__device__ inline void wgmma_fence() {}

template <int kCount>
__device__ void pin_registers(float (&)[kCount]) {}

template <int kRegisters>
__device__ void setmaxnreg_inc() {}

template <int kRegisters>
__device__ void setmaxnreg_dec() {}

}  // namespace nvfp4::ptx
