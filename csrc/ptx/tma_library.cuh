// The forms of TMA that only the library uses.
// PTX ISA, "cp.async.bulk.tensor" and "cp.async.bulk.prefetch.tensor".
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

// Loads to the same place in both CTAs of a cluster, and credits `barrier` in each.
__device__ inline void tma_load_to_both(uint32_t destination, const CUtensorMap& map, Box box,
                                        uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;"
      :
      : "r"(destination), "l"(&map), "r"(box.x), "r"(box.y), "r"(box.z), "r"(barrier),
        "h"(uint16_t{0b11})
      : "memory");
}

}  // namespace nvfp4::ptx
