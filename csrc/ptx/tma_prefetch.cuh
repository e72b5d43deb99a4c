// TMA's prefetch with no cache policy.
// PTX ISA, "cp.async.bulk.prefetch.tensor".
// https://docs.nvidia.com/cuda/parallel-thread-execution/#data-movement-and-conversion-instructions-cp-async-bulk-tensor
#pragma once

#include "ptx/tma.cuh"

namespace nvfp4::ptx {

// Brings a box into L2.
__device__ inline void tma_prefetch(const CUtensorMap& map, Box box) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
               :
               : "l"(&map), "r"(box.x), "r"(box.y), "r"(box.z));
}

}  // namespace nvfp4::ptx
