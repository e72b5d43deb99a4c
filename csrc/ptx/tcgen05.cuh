// Blackwell's tensor cores and tensor memory (TMEM), always for a pair of CTAs (cta_group::2).
// PTX ISA, "TensorCore 5th Generation Family Instructions".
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

// Whether an MMA keeps its A operand for the next one, takes the kept one, or does neither.
enum class CollectorA { kDiscard, kFill, kLastUse };

#define NVFP4_TCGEN05_MMA(collector)                                                      \
  asm volatile(                                                                           \
      "{ .reg .pred add; setp.ne.u32 add, %6, 0;\n"                                       \
      "tcgen05.mma.cta_group::2.kind::mxf4nvf4.block_scale.block16" collector             \
      " [%0], %1, %2, %3, [%4], [%5], add; }"                                             \
      :                                                                                   \
      : "r"(d), "l"(a), "l"(b), "r"(shape), "r"(sfa), "r"(sfb), "r"(uint32_t{accumulate}) \
      : "memory")

// d = a @ b.T (+ d) over 64 of K. d and the scales are in TMEM; a and b are matrix descriptors.
template <CollectorA kCollector>
__device__ inline void tcgen05_mma(uint32_t d, uint64_t a, uint64_t b, uint32_t shape, uint32_t sfa,
                                   uint32_t sfb, bool accumulate) {
  if constexpr (kCollector == CollectorA::kFill) {
    NVFP4_TCGEN05_MMA(".collector::a::fill");
  } else if constexpr (kCollector == CollectorA::kLastUse) {
    NVFP4_TCGEN05_MMA(".collector::a::lastuse");
  } else {
    NVFP4_TCGEN05_MMA("");
  }
}

#undef NVFP4_TCGEN05_MMA

// Arrives on `barrier` in both CTAs once all this thread's MMAs and copies are done.
__device__ inline void tcgen05_commit(uint32_t barrier) {
  asm volatile(
      "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64"
      " [%0], %1;"
      :
      : "r"(barrier), "h"(kBothCtas)
      : "memory");
}

// Thread t gets 16 columns of lane t, counted from `tmem`. Warp w can reach only the 32 lanes from
// 32 * (w % 4).
__device__ inline void tcgen05_ld_32x32b(float (&v)[16], uint32_t tmem) {
  asm volatile(
      "tcgen05.ld.sync.aligned.32x32b.x16.b32"
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, [%16];"
      : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3]), "=f"(v[4]), "=f"(v[5]), "=f"(v[6]),
        "=f"(v[7]), "=f"(v[8]), "=f"(v[9]), "=f"(v[10]), "=f"(v[11]), "=f"(v[12]), "=f"(v[13]),
        "=f"(v[14]), "=f"(v[15])
      : "r"(tmem)
      : "memory");
}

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
