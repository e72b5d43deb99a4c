// Blackwell's tensor cores and tensor memory (TMEM), always for a pair of CTAs (cta_group::2).
// PTX ISA, "TensorCore 5th Generation Family Instructions".
// https://docs.nvidia.com/cuda/parallel-thread-execution/#tcgen05-mma-instructions
//
// TMEM is 128 lanes by 512 columns of 32-bit cells in each CTA. An address is lane << 16 | column.
#pragma once

#include <cstdint>

namespace nvfp4::ptx {

inline constexpr int kTmemLanes = 128;
inline constexpr int kTmemColumns = 512;

// The pair as a mask of cluster ranks. A cluster is one pair.
inline constexpr uint16_t kBothCtas = 0b11;

__device__ constexpr uint32_t tmem_offset(int lane, int column) { return lane << 16 | column; }

// One whole warp of each CTA executes these three. The address goes to shared memory at `result`.
__device__ inline void tcgen05_alloc(uint32_t result, uint32_t columns) {
  asm volatile("tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [%0], %1;"
               :
               : "r"(result), "r"(columns)
               : "memory");
}

__device__ inline void tcgen05_relinquish_alloc_permit() {
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::2.sync.aligned;" ::: "memory");
}

__device__ inline void tcgen05_dealloc(uint32_t tmem, uint32_t columns) {
  asm volatile("tcgen05.dealloc.cta_group::2.sync.aligned.b32 %0, %1;"
               :
               : "r"(tmem), "r"(columns)
               : "memory");
}

// Copies 32 rows of 16 bytes into 4 columns, repeated in each quarter of the lanes. Each CTA's TMEM
// is filled from that CTA's own shared memory.
__device__ inline void tcgen05_cp_32x128b(uint32_t tmem, uint64_t source) {
  asm volatile("tcgen05.cp.cta_group::2.32x128b.warpx4 [%0], %1;"
               :
               : "r"(tmem), "l"(source)
               : "memory");
}

// An MMA keeps its A operand for the next one, takes the kept one, or does neither.
struct Collector {
  static constexpr char kFill[] = ".collector::a::fill";
  static constexpr char kLastUse[] = ".collector::a::lastuse";
  static constexpr char kNone[] = "";
};

// d = a @ b.T (+ d) over 64 of K. d and the scales are in TMEM; a and b are matrix descriptors.
template <const char* kCollector>
__device__ inline void tcgen05_mma(uint32_t d, uint64_t a, uint64_t b, uint32_t shape, uint32_t sfa,
                                   uint32_t sfb, bool accumulate) {
  asm volatile(
      "{ .reg .pred add; setp.ne.u32 add, %6, 0;\n"
      "tcgen05.mma.cta_group::2.kind::mxf4nvf4.block_scale.block16%7"
      " [%0], %1, %2, %3, [%4], [%5], add; }"
      :
      : "r"(d), "l"(a), "l"(b), "r"(shape), "r"(sfa), "r"(sfb), "r"(uint32_t{accumulate}),
        "C"(kCollector)
      : "memory");
}

// Arrives on `barrier` in both CTAs once all this thread's MMAs and copies are done.
__device__ inline void tcgen05_commit(uint32_t barrier) {
  asm volatile(
      "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64"
      " [%0], %1;"
      :
      : "r"(barrier), "h"(kBothCtas)
      : "memory");
}

// Loads 16 lanes by 64 columns. Thread t gets columns 8i + 2 * (t % 4) and the next: of lane t / 4
// in `upper`, and of the lane 8 further on in `lower`. Warp w can reach only the 32 lanes from
// 32 * (w % 4).
#define NVFP4_FOUR(i) "=f"(upper[i]), "=f"(upper[i + 1]), "=f"(lower[i]), "=f"(lower[i + 1])
__device__ inline void tcgen05_ld_16x256b(float (&upper)[16], float (&lower)[16], uint32_t tmem) {
  asm volatile(
      "tcgen05.ld.sync.aligned.16x256b.x8.b32"
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19,"
      " %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, [%32];"
      : NVFP4_FOUR(0), NVFP4_FOUR(2), NVFP4_FOUR(4), NVFP4_FOUR(6), NVFP4_FOUR(8), NVFP4_FOUR(10),
        NVFP4_FOUR(12), NVFP4_FOUR(14)
      : "r"(tmem)
      : "memory");
}
#undef NVFP4_FOUR

__device__ inline void tcgen05_wait_ld() {
  asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
}

// A barrier orders tcgen05 work only with the first of these before it and the second after it.
__device__ inline void tcgen05_fence_before_thread_sync() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}

__device__ inline void tcgen05_fence_after_thread_sync() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

}  // namespace nvfp4::ptx
