// The swapped tile, for few tokens and for experts: weights are the MMA's 256 rows, and a run of
// tokens its columns. Each tile's MMAs and loads are only as wide as its own run.
//
// The kernel, its barriers and the loops of its roles are those of the folder above. What a role
// does with a stage or with the sums is overloaded here, for a RunPlace. As there, a is the tokens.
// Two things differ: gate_loaded counts a stage's weights and up_loaded its tokens, and the
// multiplier may also wait on stage_free, before it copies over an earlier stage's scales.
#pragma once

#include "kernels/sm100/params.cuh"
#include "kernels/sm100/swapped/order.cuh"

namespace nvfp4::sm100 {

inline constexpr int kMostMmaColumns = 256;  // A longer run takes two MMAs.
inline constexpr int kHalfWarp = 16;

// A box's size is fixed, so a CTA's share of the tokens comes in several of these heights.
inline constexpr int kTallBoxRows = 64, kShortBoxRows = kRunStepRows / kPairCtas;

// The epilogue takes tokens in chunks. A staged row has 16 spare bytes, against bank conflicts.
inline constexpr int kChunkRows = 16;
using StagedChunk = uint16_t[kChunkRows][32 + 8];

// Each of kProducts_ is 256 rows of weights by up to kMostRows_ tokens. Without a gate, a second is
// the next 256 columns of c.
template <class Op_, int kProducts_, int kMostRows_>
struct SwappedTile {
  using Op = Op_;
  static_assert(Op::Tokens::kPacked, "FP4 tensor cores take NVFP4 tokens");
  static constexpr int kProducts = kProducts_, kMostRows = kMostRows_, kLead = 0;
  static constexpr bool kGated = Op::Epilogue::kGated, kGathers = false;

  // Long runs leave TMEM room for one product only, which gate and up then share. Of every 32 rows
  // of each, a CTA takes 16: the gate's into a half of a warp's lanes, and up's into the other.
  static constexpr bool kInterleaves = kGated && kProducts == 1;
  static constexpr int kMatrices = kGated ? 2 : 1;
  static constexpr int kUpOffset = kGated ? 0 : kMmaRows;
  static constexpr int kWidth = kProducts * kMmaRows / kMatrices;
  static constexpr int kTokenBlocks = ceil_div(kMostRows, kScaleBlockRows);

  // Each CTA holds its own rows of weights and half the tokens, but the scales of all of them.
  struct Stage {
    alignas(1024) uint8_t weights[kProducts][ptx::kTmemLanes * kStageRowBytes];
    alignas(1024) uint8_t tokens[kMostRows / kPairCtas * kStageRowBytes];
    uint8_t weight_scales[kProducts][kStageScaleBytes];
    uint8_t token_scales[kTokenBlocks][kStageScaleBytes];
  };
  static constexpr int kWeightBytes = ptx::kTmemLanes * kStageRowBytes + kStageScaleBytes;
  __host__ __device__ static constexpr int token_bytes(int padded_rows) {
    return padded_rows / kPairCtas * kStageRowBytes +
           ceil_div(padded_rows, kScaleBlockRows) * kStageScaleBytes;
  }

  static constexpr int kStages =
      (kSharedCapacityBytes - kEpilogueWarps * sizeof(StagedChunk)) / sizeof(Stage);

  // TMEM: | each product's sums | set 0: each step's scales of tokens, then of weights | set 1 ...
  static constexpr int kScalesColumn = kProducts * kMostRows;
  static constexpr int kStepScaleColumns = (kTokenBlocks + kProducts) * kScaleBlockColumns;
  static constexpr int kSetColumns = kStepsPerStage * kStepScaleColumns;
  static constexpr int kScaleSets =
      std::min(kStages, (ptx::kTmemColumns - kScalesColumn) / kSetColumns);
  static_assert(kScaleSets > 1 && kStages % kScaleSets == 0);

  struct Shared {
    Stage stages[kStages];
    alignas(16) StagedChunk staging[kEpilogueWarps];
    uint64_t gate_loaded[kStages], up_loaded[kStages], stage_free[kStages];
    uint64_t gate_done, up_done, sums_free;
    uint32_t tmem;
  };
  static_assert(sizeof(Shared) <= kSharedCapacityBytes);

  using Order = RunOrder<std::conditional_t<kHasOrder<Op, Dense>, DenseRun, RoutedRuns>, kWidth>;
};

template <class Op, int kProducts, int kMostRows>
struct Params<SwappedTile<Op, kProducts, kMostRows>> {
  using Tile = SwappedTile<Op, kProducts, kMostRows>;
  CUtensorMap tall_a, short_a, sfa, b[Tile::kMatrices], sfb[Tile::kMatrices];
  typename Tile::Order order;
  int stages;
  ptx::CachePolicy weight_policy;
  typename Op::Epilogue::Output* c;
  int n;
  typename Op::Epilogue::Params epilogue;
};

}  // namespace nvfp4::sm100
