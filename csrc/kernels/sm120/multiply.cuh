// The warps that multiply: from stages to sums in registers, and from those to c.
#pragma once

#include "kernels/sm120/loader.cuh"
#include "ptx/mma_fp4.cuh"

namespace nvfp4::sm120 {

// The column of a strip that is row g + 8 * half of the MMA.
//
// A lane should end with columns 2g and 2g + 1. But ldmatrix reads eight rows at once, and eight
// even ones would share their banks in twos. So the upper 16 lanes take their columns in the other
// order.
__device__ inline uint32_t strip_column(uint32_t g, uint32_t half) {
  return 2 * g + (half ^ g / 4);
}

template <class Tile>
class Multiplier {
 public:
  using Sums = StripSums<Tile::kOctets>[Tile::kStrips];

  __device__ Multiplier(uint32_t warp, const Place& tile, uint32_t scale_row)
      : row(warp / kWarpsAcross * 8 * Tile::kOctets),
        column(warp % kWarpsAcross * kStripColumns * Tile::kStrips) {
    const uint32_t lane = threadIdx.x % 32;
    token_codes_ = Tile::Tokens::offset(row + lane % 8, lane / 8);
    token_scales_ = scale_word_offset(scale_row + row + lane / 4);
    weight_codes_ = Tile::Weights::offset(column + strip_column(lane % 8, lane / 8 % 2), lane / 16);
    for (int side = 0; side < 2; ++side) {
      const uint32_t first = tile.column + side * Tile::kSecondSide + column;
      weight_scales_[side] = scale_word_offset(first + strip_column(lane / 4, lane % 2));
    }
  }

  // All of a stage's weights stay in registers while its tokens pass by, an octet at a time.
  __device__ void multiply(Sums& sums, const typename Tile::Stage& stage) const {
    constexpr int kUnits = 2 * Tile::kStrips;  // A unit is one side of one strip.
    Fragment weights[kStepsPerStage][kUnits];
#pragma unroll
    for (int i = 0; i < kStepsPerStage * kUnits; ++i) {
      weights[i / kUnits][i % kUnits] = read_weights(stage, i / kUnits, i % kUnits / 2, i % 2);
    }
#pragma unroll
    for (int octet = 0; octet < Tile::kOctets; ++octet) {
      const uint4 codes = ptx::ldmatrix_x4(shared_address(stage.tokens.codes) + token_codes_ +
                                           8 * octet * kStageRowBytes);
#pragma unroll
      for (int step = 0; step < kStepsPerStage; ++step) {
        const uint2 tokens = step ? uint2{codes.z, codes.w} : uint2{codes.x, codes.y};
        const uint32_t scales = read_scales(stage.tokens.scales, token_scales_, step, 8 * octet);
#pragma unroll
        for (int unit = 0; unit < kUnits; ++unit) {
          const Fragment& w = weights[step][unit];
          ptx::mma_m16n8k64(sums[unit / 2][unit % 2][octet], w.codes, tokens, w.scales, scales);
        }
      }
    }
  }

  // See strip_column.
  __device__ static void put_in_order(StripSums<Tile::kOctets>& strip) {
    const bool swapped = threadIdx.x % 32 >= 16;
#pragma unroll
    for (int i = 0; i < 2 * Tile::kOctets; ++i) {
      float4& sum = strip[i % 2][i / 2];
      sum = swapped ? float4{sum.z, sum.w, sum.x, sum.y} : sum;
    }
  }

  const uint32_t row, column;  // Where this warp's part starts in the tile.

 private:
  struct Fragment {
    uint4 codes;
    uint32_t scales;
  };

  __device__ Fragment read_weights(const typename Tile::Stage& stage, int step, int strip,
                                   int side) const {
    const auto& from = stage.sides[side];
    const uint32_t codes = (weight_codes_ ^ 32 * step) + strip * kStripColumns * kStageRowBytes;
    return {ptx::ldmatrix_x4(shared_address(from.codes) + codes),
            read_scales(from.scales, weight_scales_[side], step, strip * kStripColumns)};
  }

  // A warp's part starts at a multiple of its size, so the offsets of two rows simply add up.
  __device__ static uint32_t read_scales(const uint8_t* blocks, uint32_t own, int step, int row) {
    return ptx::ld_shared_u32(shared_address(blocks) + own + step * kScaleBlockBytes +
                              scale_word_offset(row));
  }

  uint32_t token_codes_, token_scales_, weight_codes_, weight_scales_[2];  // This lane's offsets.
};

template <class Tile>
__device__ void run_multiplier(const typename Tile::Params& p, typename Tile::Shared& shared,
                               uint32_t warp) {
  RingCursor<Tile::kStages> ring;
  for (uint32_t index = blockIdx.x, tiles = p.order.size(); index < tiles; index += gridDim.x) {
    const Place tile = p.order.locate(index);
    const typename Tile::Epilogue epilogue(p.output.epilogue, 1.0f, Tile::kRouted ? tile.batch : 0);
    const Multiplier<Tile> own(warp, tile, p.scale_row(index, tile));
    // A warp with no tokens leaves its scheduler's tensor core to the warp above.
    const bool has_tokens = own.row < tile.rows;

    typename Multiplier<Tile>::Sums sums = {};
#pragma unroll 1
    for (uint32_t k = 0; k < p.stages; ++k, ring.advance()) {
      ptx::mbarrier_wait(shared_address(&shared.loaded[ring.stage]), ring.phase);
      __syncwarp();
      if (has_tokens) own.multiply(sums, shared.stages[ring.stage]);
      __syncwarp();
      ptx::mbarrier_arrive_if(threadIdx.x % 32 == 0, shared_address(&shared.free[ring.stage]));
    }

    if (!has_tokens) continue;
#pragma unroll
    for (int strip = 0; strip < Tile::kStrips; ++strip) {
      own.put_in_order(sums[strip]);
      Tile::store(p.output, epilogue, tile, own.row, own.column + strip * kStripColumns,
                  sums[strip]);
    }
  }
}

}  // namespace nvfp4::sm120
