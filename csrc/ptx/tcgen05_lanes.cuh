// The load from tensor memory that gives each thread a lane of its own.
// PTX ISA, "tcgen05.ld", shape 32x32b.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#tcgen05-instructions-tcgen05-ld
#pragma once

#include <cstdint>

namespace nvfp4::ptx {

// Thread t gets 16 columns of lane t of its warp's quarter.
#define NVFP4_FOUR(i) "=f"(v[i]), "=f"(v[i + 1]), "=f"(v[i + 2]), "=f"(v[i + 3])
__device__ inline void tcgen05_ld_32x32b(float (&v)[16], uint32_t tmem) {
  asm volatile(
      "tcgen05.ld.sync.aligned.32x32b.x16.b32"
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, [%16];"
      : NVFP4_FOUR(0), NVFP4_FOUR(4), NVFP4_FOUR(8), NVFP4_FOUR(12)
      : "r"(tmem)
      : "memory");
}
#undef NVFP4_FOUR

}  // namespace nvfp4::ptx
