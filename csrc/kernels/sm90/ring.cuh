// Packed operands on their way through shared memory: the ring that holds them, and how it is read.
//
// A dot product may visit K in any order that both operands share, so the order is whatever makes
// the loads widest. A quad of lanes shares a row. Of each half of a stage, lane c takes codes 32c
// to 32c + 31: 16 bytes and two scales. The first 16 serve one step, and the others the next.
#pragma once

#include <numeric>

#include "core/decode.cuh"
#include "host/tensor_map.h"
#include "ptx/cluster.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/memory.cuh"
#include "ptx/tma.cuh"

namespace nvfp4::sm90 {

using ptx::shared_address;

inline constexpr int kHalfK = kStageK / 2;

template <int kCount>
__device__ void init_barriers(uint64_t (&barriers)[kCount], int arrivals) {
#pragma unroll
  for (uint64_t& barrier : barriers) ptx::mbarrier_init(shared_address(&barrier), arrivals);
}

// 256 of K for kRows rows of each matrix, as TMA writes them, from a multiple of kRows.
template <int kMatrices_, int kRows>
struct PackedStage {
  static constexpr int kMatrices = kMatrices_;
  static constexpr int kScaleBlocks =
      ceil_div(kScaleBlockRows - std::gcd(kRows, kScaleBlockRows) + kRows, kScaleBlockRows);

  alignas(1024) uint8_t codes[kMatrices][kRows * kStageRowBytes];
  uint8_t scales[kMatrices][kScaleBlocks * kStageScaleBytes];

  struct Maps {
    CUtensorMap codes[kMatrices], scales[kMatrices];
  };

  static Maps maps(const Problem& p, const Operand* operands, int rows) {
    Maps maps;
    for (int i = 0; i < kMatrices; ++i) {
      maps.codes[i] = codes_map(p, operands[i], rows, kRows);
      maps.scales[i] = scales_map(p, operands[i], rows, kScaleBlocks);
    }
    return maps;
  }
};

template <class Stage, int kStages_>
struct PackedRing {
  static constexpr int kStages = kStages_;
  using Cursor = RingCursor<kStages>;
  using Maps = typename Stage::Maps;

  Stage stages[kStages];
  uint64_t loaded[kStages], free[kStages];

  __device__ void wait_until_free(Cursor at) {
    ptx::mbarrier_wait(shared_address(&free[at.stage]), at.phase ^ 1);
  }

  __device__ static ptx::Box codes_box(uint32_t half, uint32_t row, uint32_t batch) {
    return {half * (kStageRowBytes / 2), row, batch};
  }

  __device__ static ptx::Box scales_box(uint32_t half, uint32_t row, uint32_t batch) {
    return {half * (kStageScaleElements / 2), row / kScaleBlockRows, batch};
  }

  __device__ void load(Cursor at, const Maps& maps, uint32_t half, uint32_t row, uint32_t batch,
                       ptx::CachePolicy policy) {
    const uint32_t barrier = shared_address(&loaded[at.stage]);
    ptx::mbarrier_arrive_expect_tx(barrier, sizeof(Stage));
#pragma unroll
    for (int i = 0; i < Stage::kMatrices; ++i) {
      ptx::tma_load(shared_address(stages[at.stage].codes[i]), maps.codes[i],
                    codes_box(half, row, batch), barrier, policy);
      ptx::tma_load(shared_address(stages[at.stage].scales[i]), maps.scales[i],
                    scales_box(half, row, batch), barrier, policy);
    }
  }

  __device__ void wait_until_loaded(Cursor at) {
    ptx::mbarrier_wait(shared_address(&loaded[at.stage]), at.phase);
  }

  // For a whole warp, once it has used what it read: TMA can overtake a read that is still queued.
  __device__ void release(Cursor& at, bool wanted = true) {
    ptx::mbarrier_arrive_if(wanted & (threadIdx.x % 32 == 0), shared_address(&free[at.stage]));
    at.stage += wanted;
    if (at.stage == kStages) at.stage = 0, at.phase ^= 1;
  }
};

// The first of the kOwnColumns rows that a quad takes, among a warp's 8 * kOwnColumns. The quads
// that load at the same time are kept 4 rows apart, so that the swizzle sends them to different
// banks.
template <int kOwnColumns>
__device__ uint32_t quad_row(uint32_t quad) {
  return (quad & 1) * 4 + quad / 2 * kOwnColumns % 4 + quad / 2 * kOwnColumns / 4 * 8;
}

// Where a lane's share of a row lies in a stage.
struct RowOffsets {
  uint32_t codes, scales;

  RowOffsets() = default;

  // `row` counts from the stage's first, which is `first_row` in its matrix.
  __device__ RowOffsets(uint32_t row, uint32_t first_row) {
    const uint32_t lane = ptx::fresh_tid() % 4, scale_row = first_row % kScaleBlockRows + row;
    codes = row * kStageRowBytes + (lane ^ row % 8) * 16;
    scales = scale_row / kScaleBlockRows * kStageScaleBytes + scale_word_offset(scale_row) +
             lane / 2 * kScaleBlockBytes + lane % 2 * 2;
  }

  // The row is this one, exclusive-or `next`.
  __device__ uint32_t codes_of(int half, int next) const {
    return codes ^ (4 * half ^ next) * 16 ^ next * kStageRowBytes;
  }
};

// A lane's share of one row, for half of a stage.
template <class Decode>
class RowShare {
 public:
  template <class Stage>
  __device__ void load(const Stage& stage, int half, RowOffsets at, int matrix = 0, int next = 0) {
    const uint32_t scales = (at.scales ^ scale_word_offset(next)) + half * kStageScaleBytes / 2;
    codes_ = ptx::ld_shared_v4(shared_address(stage.codes[matrix]) + at.codes_of(half, next));
    scales_ = ptx::ld_shared_u16(shared_address(stage.scales[matrix]) + scales);
  }

  // The first or second 8 of this lane's codes in `step`.
  __device__ uint4 decode(int step, int word) const {
    const uint32_t words[] = {codes_.x, codes_.y, codes_.z, codes_.w};
    return Decode::word(words[step % 2 * 2 + word], Decode::scales(scales_), step % 2);
  }

  // Puts each step's second word in the place of its first, if `wanted`.
  __device__ void skip_first_words(bool wanted) {
    if (wanted) codes_.x = codes_.y, codes_.z = codes_.w;
  }

  // Where K ends after 64 of this half, lanes 2 and 3 hold zeros. They take over the second step's
  // codes from lanes 0 and 1, so that the first step does it all.
  __device__ void fold() {
    const auto across = [](uint32_t x) { return __shfl_xor_sync(~0u, x, 2); };
    codes_.x |= across(codes_.z), codes_.y |= across(codes_.w), scales_ |= across(scales_) >> 8;
  }

 private:
  uint4 codes_;
  uint32_t scales_;
};

// How consumers read the ring of weights. DirectTokens reorders it first.
template <class Decode>
struct WeightsAsStored {
  struct WeightShare : RowShare<Decode> {
    template <class Shared, class Cursor>
    __device__ static void wait(Shared& shared, Cursor at, int half) {
      if (half == 0) shared.weights.wait_until_loaded(at);
    }

    template <class Shared>
    __device__ void load(Shared& shared, int stage, int half, RowOffsets at, int matrix, int next) {
      RowShare<Decode>::load(shared.weights.stages[stage], half, at, matrix, next);
    }
  };
};

}  // namespace nvfp4::sm90
