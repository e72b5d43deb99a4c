// The tall kernel's sizes, its argument and its shared memory.
#pragma once

#include "core/problem.h"
#include "kernels/strip.cuh"

namespace nvfp4::tall {

inline constexpr int kStageK = 128;
inline constexpr int kRowVectors = kStageK / 8;  // Of 16 bytes, in a stage of one token.
inline constexpr int kGrainRows = 32;            // A short tile skips whole grains.

template <class Op, int kRows, int kColumns>
struct TileConfig : StripTile<Op, kRows, kColumns> {
  static_assert(!Op::Tokens::kPacked, "the tall kernel takes 16-bit tokens");
  static constexpr int kWarps = kColumns / kStripColumns, kThreads = 32 * kWarps;
  static constexpr int kOctets = kRows / 8;

  // As many as have the registers, and fit the 100 KiB that the smallest SM has to share.
  static constexpr int kCtasPerSm = kRows == 128 ? 1 : 3;

  struct TokenStage {
    uint4 vectors[kRows][kRowVectors];

    // The 8 lanes that read together have two rows among them, and every fourth vector of each.
    __device__ static uint32_t slot(uint32_t row, uint32_t vector) {
      return vector ^ vector / 8 * 2 ^ row % 2;
    }
  };

  struct Params {
    Operand a, sides[2];
    uint32_t k;
    const int* sources;  // As in Routing.
    typename TileConfig::Order order;
    typename TileConfig::Output output;
  };
};

}  // namespace nvfp4::tall
