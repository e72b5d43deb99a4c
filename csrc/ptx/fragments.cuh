// How mma.sync's operands reach shared memory on sm_120, and go from there to registers.
// PTX ISA, "cp.async.bulk.tensor" and "ldmatrix".
// https://docs.nvidia.com/cuda/parallel-thread-execution/#warp-level-matrix-instructions-ldmatrix
#pragma once

#include "ptx/tma.cuh"

namespace nvfp4::ptx {

// As tma_load, into this CTA. For sm_120, ptxas makes a function call of the cluster's form.
__device__ inline void tma_load_cta(uint32_t destination, const CUtensorMap& map, Box box,
                                    uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cta.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];"
      :
      : "r"(destination), "l"(&map), "r"(box.x), "r"(box.y), "r"(box.z), "r"(barrier)
      : "memory");
}

// Loads four matrices of 8 rows by 16 bytes. Lane i gives the address of row i % 8 of matrix i / 8,
// and lane 4g + q gets word q of each one's row g.
__device__ inline uint4 ldmatrix_x4(uint32_t row_address) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(row_address)
               : "memory");
  return v;
}

__device__ inline uint32_t ld_shared_u32(uint32_t address) {
  uint32_t value;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
  return value;
}

}  // namespace nvfp4::ptx
