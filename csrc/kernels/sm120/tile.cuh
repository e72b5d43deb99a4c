// The GeForce kernel's sizes, its argument and its shared memory.
#pragma once

#include <cuda.h>

#include "core/pipeline.cuh"
#include "kernels/strip.cuh"

namespace nvfp4::sm120 {

inline constexpr int kSharedCapacityBytes = 99 * 1024;

// Half of the other kernels' stage. Shared memory would hold only one of those for the largest
// tile.
inline constexpr int kStageK = 128;
inline constexpr int kStepsPerStage = kStageK / kScaleBlockK;
inline constexpr int kStageRowBytes = kStageK / 2;
inline constexpr int kStageScaleBytes = kStepsPerStage * kScaleBlockBytes;

// The two warps that share a scheduler are one above the other.
inline constexpr int kWarpsAcross = 4, kWarpsDown = 2;
inline constexpr int kMmaWarps = kWarpsAcross * kWarpsDown;
inline constexpr int kLoadWarp = kMmaWarps;

// Registers move by warpgroups, so the loader comes with three idle warps.
inline constexpr int kThreads = 32 * (kMmaWarps + 4);
inline constexpr int kMmaRegisters = 232, kLoadRegisters = 40;

// A stage of kRows rows of one matrix, with the scales of their whole block of 128.
template <int kRows>
struct OperandStage {
  static_assert(kScaleBlockRows % kRows == 0);
  alignas(512) uint8_t codes[kRows * kStageRowBytes];
  uint8_t scales[kStageScaleBytes];

  // Where TMA's 64-byte swizzle puts the ith 16 bytes of a row.
  __device__ static uint32_t offset(uint32_t row, uint32_t i) {
    return row * kStageRowBytes + (i ^ row / 2 % 4) * 16;
  }
};

struct OperandMaps {
  CUtensorMap codes, scales;
};

template <class Op, int kRows, int kColumns>
struct TileConfig : StripTile<Op, kRows, kColumns> {
  static_assert(Op::Tokens::kPacked, "FP4 tensor cores take NVFP4 tokens");

  // A warp's part of the tile.
  static constexpr int kOctets = kRows / kWarpsDown / 8;
  static constexpr int kStrips = kColumns / kWarpsAcross / kStripColumns;

  using Tokens = OperandStage<kRows>;
  using Weights = OperandStage<kColumns>;
  struct Stage {
    Weights sides[2];
    Tokens tokens;
  };
  static constexpr int kStages = kSharedCapacityBytes / (sizeof(Stage) + 2 * sizeof(uint64_t));

  struct Shared {
    Stage stages[kStages];
    uint64_t loaded[kStages], free[kStages];
  };
  static_assert(sizeof(Shared) <= kSharedCapacityBytes);

  struct Params {
    OperandMaps sides[2], tokens;
    typename TileConfig::Order order;
    uint32_t stages;  // Along K. The last is padded with zeros.
    typename TileConfig::Output output;

    // Where the scales of a tile's first token lie. Each run of an expert's starts a block.
    __device__ uint32_t scale_row(uint32_t index, const Place& tile) const {
      if constexpr (TileConfig::kRouted) return order.across.quotient(index) * kScaleBlockRows;
      return tile.row;
    }
  };
};

}  // namespace nvfp4::sm120
