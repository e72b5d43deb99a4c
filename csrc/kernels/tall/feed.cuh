// A thread's loads: its part of the CTA's tokens, into shared memory, and its own weights, into
// registers. No other warp needs those.
//
// Tokens past K are copied as zeros. Past any other edge the last row or block is read again, so
// the main loop has no edges. Addresses are worked out anew each time, as the sums leave no room
// for them.
#pragma once

#include "core/format.h"
#include "kernels/tall/tile.cuh"
#include "ptx/mma.cuh"

namespace nvfp4::tall {

// A lane's share of a stage of one row of weights. Lane 4g + q has codes 32q to 32q + 31.
struct RowShare {
  uint4 codes;
  uint32_t scales;
};
struct StripShare {
  RowShare rows[2][2];  // By side and column.
};

template <class Tile>
__device__ StripShare load_weights(const typename Tile::Params& p, const Place& tile, uint32_t k) {
  const uint32_t thread = ptx::fresh_tid(), own = min(k + thread % 4 * 32, p.k - 32);
  StripShare share;
  for (int side : {0, 1}) {
    const Operand& b = p.sides[side];
    const uint32_t row =
        min(tile.column + side * Tile::kSecondSide + thread / 4 * 2, p.output.n - 2);
    const uint64_t block =
        uint64_t{row / kScaleBlockRows} * (p.k / kScaleBlockK) + own / kScaleBlockK;
    const char* codes = static_cast<const char*>(b.data) + tile.batch * b.batch_stride_bytes +
                        row * b.row_stride_bytes + own / 2;
    const char* scales = static_cast<const char*>(b.scales) +
                         tile.batch * b.scales_batch_stride_bytes + block * kScaleBlockBytes +
                         (scale_word_offset(row) + own / 16 % 4);
    for (int i : {0, 1}) {
      share.rows[side][i] = {*reinterpret_cast<const uint4*>(codes + i * b.row_stride_bytes),
                             *reinterpret_cast<const uint16_t*>(scales + scale_word_offset(i))};
    }
  }
  return share;
}

// Eight lanes copy each of these rows of a.
template <class Tile>
class TokenRows {
 public:
  __device__ TokenRows(const typename Tile::Params& p, const Place& tile) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint32_t row = tile.row + min(i * kAtOnce + thread_ / 8, tile.rows - 1);
      sources_[i] = Tile::kRouted && p.sources ? p.sources[row] : row;
    }
  }

  __device__ void copy(const typename Tile::Params& p, const Place& tile, uint32_t k,
                       typename Tile::TokenStage& to) const {
    const char* a = static_cast<const char*>(p.a.data) + 2ull * k + thread_ % 8 * 16;
    if (!Tile::kRouted) a += tile.batch * p.a.batch_stride_bytes;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i * kAtOnce / kGrainRows * kGrainRows >= tile.rows) break;
      const uint32_t row = i * kAtOnce + thread_ / 8;
      for (int half : {0, 1}) {
        ptx::cp_async(to.vectors[row][to.slot(row, 8 * half + thread_ % 8)],
                      a + sources_[i] * p.a.row_stride_bytes + 128 * half,
                      k + kStageK / 2 * half < p.k);
      }
    }
    ptx::cp_async_commit();
  }

 private:
  static constexpr int kAtOnce = kThreads / 8, kCount = Tile::kRows / kAtOnce;
  static_assert(kGrainRows % kAtOnce == 0);

  uint32_t thread_ = ptx::fresh_tid(), sources_[kCount];
};

struct Request {
  StripShare weights;
  uint32_t rows;  // Of its tile.
};

// Requests a stage, once the one before has landed. The routing is read before the barrier, so that
// no warp's read of it queues behind another's of the weights.
template <class Tile>
__device__ Request request(const typename Tile::Params& p, uint32_t index, uint32_t k,
                           typename Tile::TokenStage& to) {
  const Place tile = p.order.locate(index);
  const TokenRows<Tile> tokens(p, tile);
  ptx::cp_async_wait<0>();
  __syncthreads();
  const StripShare weights = load_weights<Tile>(p, tile, k);
  tokens.copy(p, tile, k, to);
  return {weights, tile.rows};
}

}  // namespace nvfp4::tall
