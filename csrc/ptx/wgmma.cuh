// Hopper's warpgroup MMA, with A in registers and B in shared memory, and the register budget.
// PTX ISA, "Asynchronous Warpgroup Level Matrix Multiply-Accumulate" and "setmaxnreg".
#pragma once

#include <cstdint>

namespace nvfp4::ptx {

// A K-major operand of 128-byte swizzled rows (PTX ISA, "Matrix Descriptor Format"). Adding
// bytes / 16 to the result moves its start.
__device__ constexpr uint64_t wgmma_descriptor(uint32_t address) {
  constexpr uint64_t kBytesBetweenRowGroups = 8 * 128, kSwizzle128 = 1;
  const uint64_t start = (address & 0x3FFFF) / 16;
  return start | kBytesBetweenRowGroups / 16 << 32 | kSwizzle128 << 62;
}

// Orders this thread's register writes before the wgmmas that follow.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ inline void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Emits nothing. It keeps the compiler from moving uses of `d` across a fence or a wait.
template <int kCount>
__device__ inline void pin_registers(float (&d)[kCount]) {
#pragma unroll
  for (float& sum : d) asm volatile("" : "+f"(sum)::"memory");
}

#define NVFP4_SUMS_4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define NVFP4_SUMS_16(d, i) \
  NVFP4_SUMS_4(d, i), NVFP4_SUMS_4(d, i + 4), NVFP4_SUMS_4(d, i + 8), NVFP4_SUMS_4(d, i + 12)

// d += a @ b.T over 16 of K, in fp16 with fp32 sums. a has 64 rows, and b two for each of d's sums.
__device__ inline void wgmma(float (&d)[16], uint4 a, uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15},"
      "{%16, %17, %18, %19}, %20, 1, 1, 1, 0;"
      : NVFP4_SUMS_16(d, 0)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

__device__ inline void wgmma(float (&d)[32], uint4 a, uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"
      " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"
      "{%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
      : NVFP4_SUMS_16(d, 0), NVFP4_SUMS_16(d, 16)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

__device__ inline void wgmma(float (&d)[64], uint4 a, uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"
      " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31,"
      " %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47,"
      " %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63},"
      "{%64, %65, %66, %67}, %68, 1, 1, 1, 0;"
      : NVFP4_SUMS_16(d, 0), NVFP4_SUMS_16(d, 16), NVFP4_SUMS_16(d, 32), NVFP4_SUMS_16(d, 48)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

#undef NVFP4_SUMS_16
#undef NVFP4_SUMS_4

template <int kRegisters>
__device__ inline void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace nvfp4::ptx
