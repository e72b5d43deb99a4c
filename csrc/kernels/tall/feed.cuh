// A thread's loads: its part of the CTA's tokens, into shared memory, and its own weights, into
// registers. No other warp needs those.
//
// Tokens past K are copied as zeros. Past any other edge the last row or block is read again, so
// the main loop has no edges.
#pragma once

#include "core/format.h"
#include "kernels/tall/tile.cuh"
#include "ptx/cluster.cuh"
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

// It keeps no address, as 128 sums leave no register for one.
template <class Tile>
class Feed {
 public:
  __device__ explicit Feed(const typename Tile::Params& p) : p_(p) {}

  // Comes before a tile's requests.
  __device__ void aim(const Place& tile) {
    rows_ = tile.rows, column_ = tile.column, batch_ = tile.batch;
#pragma unroll
    for (int i = 0; i < kCopiedRows; ++i) {
      const uint32_t row = tile.row + min(i * kRowsAtOnce + ptx::fresh_tid() / 8, tile.rows - 1);
      sources_[i] = Tile::kRouted && p_.sources ? p_.sources[row] : row;
    }
  }

  __device__ uint32_t rows() const { return rows_; }

  __device__ void request(uint32_t k, typename Tile::TokenStage& tokens,
                          StripShare& weights) const {
    const uint32_t thread = ptx::fresh_tid();
    for (int side : {0, 1}) load_weights(thread, k, side, weights.rows[side]);
    copy_tokens(thread, k, tokens);
    ptx::cp_async_commit();
  }

 private:
  static constexpr int kRowsAtOnce = Tile::kThreads / 8, kCopiedRows = Tile::kRows / kRowsAtOnce;
  static_assert(kGrainRows % kRowsAtOnce == 0);

  __device__ void load_weights(uint32_t thread, uint32_t k, int side, RowShare (&to)[2]) const {
    const Operand& b = p_.sides[side];
    const uint32_t row = min(column_ + side * Tile::kSecondSide + thread / 4 * 2, p_.output.n - 2);
    const uint32_t own = min(k + thread % 4 * 32, p_.k - 32);
    const uint64_t block =
        uint64_t{row / kScaleBlockRows} * (p_.k / kScaleBlockK) + own / kScaleBlockK;
    const char* codes = static_cast<const char*>(b.data) + batch_ * b.batch_stride_bytes +
                        row * b.row_stride_bytes + own / 2;
    const char* scales = static_cast<const char*>(b.scales) + batch_ * b.scales_batch_stride_bytes +
                         block * kScaleBlockBytes + (scale_word_offset(row) + own / 16 % 4);
    for (int i : {0, 1}) {
      to[i] = {*reinterpret_cast<const uint4*>(codes + i * b.row_stride_bytes),
               *reinterpret_cast<const uint16_t*>(scales + scale_word_offset(i))};
    }
  }

  __device__ void copy_tokens(uint32_t thread, uint32_t k, typename Tile::TokenStage& to) const {
    const char* a = static_cast<const char*>(p_.a.data) + 2ull * k + thread % 8 * 16;
    if (!Tile::kRouted) a += batch_ * p_.a.batch_stride_bytes;
#pragma unroll
    for (int i = 0; i < kCopiedRows; ++i) {
      if (i * kRowsAtOnce / kGrainRows * kGrainRows >= rows_) break;
      const uint32_t row = i * kRowsAtOnce + thread / 8;
      for (int half : {0, 1}) {
        ptx::cp_async(to.vectors[row][to.slot(row, 8 * half + thread % 8)],
                      a + sources_[i] * p_.a.row_stride_bytes + 128 * half,
                      k + kStageK / 2 * half < p_.k);
      }
    }
  }

  const typename Tile::Params& p_;
  uint32_t rows_, column_, batch_, sources_[kCopiedRows];
};

}  // namespace nvfp4::tall
