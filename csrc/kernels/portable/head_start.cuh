// Keeps memory busy while a sorted layer's product waits for the launch before.
//
// The runs are not known yet, but every expert that the router chose will be read. So each CTA asks
// L2 for some scales of one pair's expert. They stay there on Hopper, where weights are marked to
// leave first.
#pragma once

#include "core/features.h"
#include "kernels/portable/octet.cuh"
#include "orders/expert_ids.cuh"
#include "ptx/prefetch.cuh"

namespace nvfp4::portable {

class HeadStart {
 public:
  template <class P>
  explicit HeadStart(const P& p)
      : ids_(p.final_ids),
        scales_{p.b1.scales, p.b2.scales},
        expert_bytes_(p.b1.scales_batch_stride_bytes),
        sides_(p.b1.scales == p.b2.scales ? 1 : 2),
        pairs_(std::min(p.m, p.l)) {}

  __device__ void request() const {
    const u32 side = blockDim.x - 1 - threadIdx.x;  // The last warp is the last to get its turn.
    if (!NVFP4_HAS_WGMMA || !ids_.ids || side >= sides_) return;
    const int expert = ids_.expert(blockIdx.x % pairs_);
    const int64_t piece = kBytes / sides_, first = blockIdx.x / pairs_ * piece;
    if (expert < 0 || first >= expert_bytes_) return;
    ptx::cp_async_bulk_prefetch((const char*)scales_[side] + expert * expert_bytes_ + first,
                                min(piece, expert_bytes_ - first));
  }

 private:
  static constexpr u32 kBytes = 128 * 1024;  // For a CTA. An H200 reads them all in 4 us.

  ExpertIds ids_;
  const void* scales_[2];
  int64_t expert_bytes_;
  u32 sides_, pairs_;  // With few pairs or experts, CTAs take successive pieces of the same.
};

}  // namespace nvfp4::portable
