// The tall kernel's sizes, its argument and its shared memory.
#pragma once

#include "core/problem.h"
#include "core/tokens_16bit.cuh"
#include "kernels/strip.cuh"

namespace nvfp4::tall {

inline constexpr int kStageK = 128;
inline constexpr int kRowVectors = kStageK / 8;  // Of 16 bytes, in a stage of one token.
inline constexpr int kGrainRows = 32;            // A short tile skips whole grains.

// Eight warps on twice the columns were 3% faster on an H200 for a large product, and up to 16%
// slower for experts: one CTA cannot hide its own barriers and epilogue.
inline constexpr int kWarps = 4, kThreads = 32 * kWarps;

template <class Op, int kRows>
struct TileConfig : StripTile<Op, kRows, kWarps * kStripColumns> {
  static_assert(!Op::Tokens::kPacked, "the tall kernel takes 16-bit tokens");
  static constexpr int kOctets = kRows / 8;

  // Experts have more latency to hide. A short tile of bf16 just has the registers for a third CTA.
  static constexpr int kMostCtasPerSm =
      2 + (kRows == 64 && TileConfig::kRouted && std::is_same_v<typename Op::Tokens, Bfloat16>);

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
