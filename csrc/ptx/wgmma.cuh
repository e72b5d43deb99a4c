// Hopper's warpgroup MMA, with A in registers and B in shared memory, and the register budget.
// PTX ISA, "Asynchronous Warpgroup Level Matrix Multiply-Accumulate".
// https://docs.nvidia.com/cuda/parallel-thread-execution/#asynchronous-warpgroup-level-matrix-instructions-wgmma-mma
#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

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

#define NVFP4_LIST_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NVFP4_LIST_16 NVFP4_LIST_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NVFP4_LIST_24 NVFP4_LIST_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define NVFP4_LIST_32 NVFP4_LIST_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define NVFP4_LIST_40 NVFP4_LIST_32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define NVFP4_LIST_48 NVFP4_LIST_40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define NVFP4_LIST_56 NVFP4_LIST_48 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define NVFP4_LIST_64 NVFP4_LIST_56 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define NVFP4_LIST_72 NVFP4_LIST_64 ",%64,%65,%66,%67,%68,%69,%70,%71"

#define NVFP4_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define NVFP4_EIGHT(i) NVFP4_FOUR(i), NVFP4_FOUR(i + 4)
#define NVFP4_SUMS_8 NVFP4_EIGHT(0)
#define NVFP4_SUMS_16 NVFP4_SUMS_8, NVFP4_EIGHT(8)
#define NVFP4_SUMS_24 NVFP4_SUMS_16, NVFP4_EIGHT(16)
#define NVFP4_SUMS_32 NVFP4_SUMS_24, NVFP4_EIGHT(24)
#define NVFP4_SUMS_40 NVFP4_SUMS_32, NVFP4_EIGHT(32)
#define NVFP4_SUMS_48 NVFP4_SUMS_40, NVFP4_EIGHT(40)
#define NVFP4_SUMS_56 NVFP4_SUMS_48, NVFP4_EIGHT(48)
#define NVFP4_SUMS_64 NVFP4_SUMS_56, NVFP4_EIGHT(56)
#define NVFP4_SUMS_72 NVFP4_SUMS_64, NVFP4_EIGHT(64)

#define NVFP4_WGMMA_OF(types, n, sums, inputs)                                                \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." types " {" NVFP4_LIST_##sums \
               "}, " inputs ", 1, 1, 1, 0;"                                                   \
               : NVFP4_SUMS_##sums                                                            \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b))
#define NVFP4_WGMMA(n, sums, inputs)                                                \
  if constexpr (kSums == sums && kHalf) NVFP4_WGMMA_OF("f16.f16", n, sums, inputs); \
  if constexpr (kSums == sums && !kHalf) NVFP4_WGMMA_OF("bf16.bf16", n, sums, inputs)

// d += a @ b.T over 16 of K, in fp16 or bf16. a has 64 rows, and b two for each of d's sums.
template <class Element, int kSums>
__device__ void wgmma(float (&d)[kSums], uint4 a, uint64_t b) {
  static_assert(kSums % 8 == 0 && kSums <= 72);
  constexpr bool kHalf = std::is_same_v<Element, __half>;
  NVFP4_WGMMA(16, 8, "{%8,%9,%10,%11}, %12");
  NVFP4_WGMMA(32, 16, "{%16,%17,%18,%19}, %20");
  NVFP4_WGMMA(48, 24, "{%24,%25,%26,%27}, %28");
  NVFP4_WGMMA(64, 32, "{%32,%33,%34,%35}, %36");
  NVFP4_WGMMA(80, 40, "{%40,%41,%42,%43}, %44");
  NVFP4_WGMMA(96, 48, "{%48,%49,%50,%51}, %52");
  NVFP4_WGMMA(112, 56, "{%56,%57,%58,%59}, %60");
  NVFP4_WGMMA(128, 64, "{%64,%65,%66,%67}, %68");
  NVFP4_WGMMA(144, 72, "{%72,%73,%74,%75}, %76");
}

}  // namespace nvfp4::ptx
