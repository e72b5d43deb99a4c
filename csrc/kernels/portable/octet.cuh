// The portable kernel moves operands 8 rows at a time. That is an octet.
#pragma once

#include "core/pipeline.cuh"
#include "core/problem.h"

namespace nvfp4::portable {

using u32 = uint32_t;

__device__ inline u32 lane() { return threadIdx.x % 32; }

// A stage of an octet's codes, in shared memory. A row is one whole line of 128 bytes, because L2
// runs out of requests before it runs out of bytes.
using OctetCodes = uint4[8 * 8];

// Where a lane's vector goes in the ith of an octet's two copies, of 4 rows each. Odd rows swap
// their vectors in pairs, to spread the banks.
__device__ inline u32 copied_to(int i) { return 32 * i + (lane() ^ lane() / 8 % 2); }

// A lane's share of an octet: 64 codes of row lane / 4, and their four scales.
template <class Decode>
struct OctetShare {
  uint4 codes[2];
  u32 scales;

  // `scales` has a word for each 64 of K and each row.
  __device__ static OctetShare of(const OctetCodes& octet, const void* scales) {
    const u32 own = 2 * lane() + lane() / 4 % 2;
    return {{octet[own], octet[own ^ 1]}, ((const u32*)scales)[lane() % 4 * 8 + lane() / 4]};
  }

  // The ith 8 of its codes, decoded.
  __device__ uint4 word(int i) const {
    return Decode::word((&codes[i / 4].x)[i % 4], Decode::scales(scales >> i / 4 * 16), i & 2);
  }
};

__device__ inline auto row_of(const Operand& x, u32 batch, u32 row) {
  return (const char*)x.data + batch * x.batch_stride_bytes + row * x.row_stride_bytes;
}

// The block of scales for the first 128 rows at `k`, a multiple of 64.
__device__ inline auto scales_of(const Operand& x, u32 batch, u32 k) {
  return (const char*)x.scales + batch * x.scales_batch_stride_bytes + k * 8ull;
}

}  // namespace nvfp4::portable
