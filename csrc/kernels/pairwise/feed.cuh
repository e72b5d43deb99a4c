// A warp's loads. Whatever lies past N or K comes as zeros.
#pragma once

#include "kernels/pairwise/tile.cuh"
#include "ptx/mma.cuh"

namespace nvfp4::pairwise {

// The terms that a warp has still to do: bit i stands for its ith.
struct Queue {
  u32 bits;

  __device__ explicit operator bool() const { return bits; }
  __device__ u32 front() const { return __ffs(bits) - 1; }
  __device__ Queue rest() const { return {bits & (bits - 1)}; }
};

// Each of these serves the front of a queue, if it has one.
struct Feed {
  const Problem& p;
  Term* terms;  // The warp's first.

  __device__ Term& front(Queue queue) const { return terms[queue.front() * kWarps]; }

  // The copies are laid out as portable::Feed::load_unit's are.
  __device__ void request_weights(Queue queue, UnitStage& buffer) const {
    if (queue) {
      const Sources& from = front(queue).sources;
      const char* const codes[] = {from.codes[0], from.codes[1]};
      const char* const scales = from.scales[lane() / 8 % 2];
      const u32 row = lane() / 8 * 32;
      const bool in_k = lane() % 8 * 32 < from.k_left, inside = in_k & (row < from.rows_left);
      const u32 to = ptx::shared_address(buffer.codes[0] + lane()) ^ lane() / 8 % 2 * 16;
      for (int i = 0; i < 4; ++i) {
        const u32 stride = (i / 2 ? p.b2 : p.b1).row_stride_bytes;
        const u32 offset = (row + i % 2) * stride + lane() % 8 * 16;
        ptx::cp_async_once(to + 512 * i, codes[i / 2] + offset, inside);
      }
      const u32 sector = lane() / 2 % 4 * kScaleBlockBytes + portable::copied_to(0) % 2 * 16;
      ptx::cp_async_once(to + offsetof(UnitStage, scales), scales + sector, in_k, lane() < 16);
    }
    ptx::cp_async_commit();
  }

  // This lane's 8 values of the stage. Several warps want the same, so they pass through L1.
  __device__ uint4 load_token(Queue queue) const {
    if (!queue) return {};
    const Sources& from = front(queue).sources;
    const uint4* own = reinterpret_cast<const uint4*>(from.token) + lane();
    return 8 * lane() < from.k_left ? __ldca(own) : uint4{};
  }
};

}  // namespace nvfp4::pairwise
