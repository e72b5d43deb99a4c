// The tall kernel, for many 16-bit tokens on a GPU that has no kernel of its own for them.
//
// It needs only sm_80's mma.sync and cp.async. Each warp decodes one strip of weights, once, and
// multiplies it by all of the tile's tokens. So the decode, which limits the portable kernel,
// serves up to 16 MMAs where it serves 3 there. A CTA stays for the whole launch, and its loads run
// a stage ahead, from one tile into the next.
//
// There are no roles, and one barrier a stage. Past it, everyone's copies of this stage's tokens
// have landed, and nobody still reads the other buffer.
#pragma once

#include "core/features.h"
#include "kernels/tall/feed.cuh"
#include "ptx/cluster.cuh"

namespace nvfp4::tall {

// Adds a stage to the sums of the first `rows` tokens, rounded up to a grain. Each height has code
// of its own, since branches among the MMAs would keep the decode from running beside them.
template <class Tile, int kHeight = Tile::kRows>
__device__ void multiply(StripSums<Tile::kOctets>& sums, const StripShare& weights,
                         const typename Tile::TokenStage& tokens, uint32_t rows) {
  if constexpr (kHeight > kGrainRows) {
    constexpr int kShorter = kHeight - kGrainRows;
    if (rows <= kShorter) return multiply<Tile, kShorter>(sums, weights, tokens, rows);
  }
  using Decode = typename Tile::Op::Tokens::Decode;
  constexpr auto mma = ptx::mma_m16n8k16<typename Decode::Element>;
  const uint32_t lane = ptx::fresh_tid() % 32, g = lane / 4, q = lane % 4;
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    uint4 w[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const RowShare& row = weights.rows[i / 2][i % 2];
      w[i / 2][i % 2] =
          in_order(Decode::word((&row.codes.x)[word], Decode::scales(row.scales), word / 2));
    }
#pragma unroll
    for (int octet = 0; octet < kHeight / 8; ++octet) {
      const uint4 x = tokens.vectors[8 * octet + g][tokens.slot(g, 4 * q + word)];
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const auto [left, right] = w[side];
        mma(sums[side][octet], {left.x, right.x, left.y, right.y}, x.x, x.y);
        mma(sums[side][octet], {left.z, right.z, left.w, right.w}, x.z, x.w);
      }
    }
    if (word < 3) __syncwarp();  // Or ptxas reads the tokens so far ahead that it must spill.
  }
}

// Blackwell's arithmetic takes no operand from constant memory. ptxas would load the parameters
// before the loop and then spill them, unless their address seems to depend on k.
template <class Params>
__device__ const Params& afresh(const Params& p, uint32_t k) {
  return (&p)[NVFP4_HAS_FP4 ? k >> 31 : 0];
}

template <class Tile>
__global__ void __launch_bounds__(kThreads, Tile::kMostCtasPerSm)
    tall_kernel(const __grid_constant__ typename Tile::Params p) {
  extern __shared__ __align__(128) uint4 shared[];
  auto* buffers = reinterpret_cast<typename Tile::TokenStage*>(shared);
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  if (blockIdx.x >= p.order.size()) return;

  Request requested = request<Tile>(p, blockIdx.x, 0, buffers[0]);
  for (uint32_t index = blockIdx.x, buffer = 0; index < p.order.size(); index += gridDim.x) {
    StripSums<Tile::kOctets> sums = {};
    uint32_t k = 0;  // Of the latest request.
#pragma unroll 1
    do {
      const auto [weights, rows] = requested;
      k = k + kStageK < p.k ? k + kStageK : 0;
      // After the last tile there is no next, and one stage is requested in vain.
      const bool moves_on = k == 0 && index + gridDim.x < p.order.size();
      requested = request<Tile>(afresh(p, k), index + moves_on * gridDim.x, k, buffers[buffer ^ 1]);
      multiply<Tile>(sums, weights, buffers[buffer], rows);
      buffer ^= 1;
    } while (k);
    const Place tile = p.order.locate(index);
    const typename Tile::Epilogue epilogue(p.output.epilogue, Tile::Op::Tokens::kSumScale,
                                           Tile::kRouted ? tile.batch : 0);
    Tile::store(p.output, epilogue, tile, 0, ptx::fresh_tid() / 32 * kStripColumns, sums);
  }
  ptx::cp_async_wait<0>();
}

}  // namespace nvfp4::tall
