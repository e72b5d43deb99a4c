// The tile of a CTA pair, and what it occupies in shared and tensor memory.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/pipeline.cuh"
#include "ptx/tcgen05.cuh"

namespace nvfp4::sm100 {

inline constexpr int kCtaRows = ptx::kTmemLanes;
inline constexpr int kTileRows = kPairCtas * kCtaRows;

// One MMA covers one block of scales, which takes a TMEM column for each 32 rows.
inline constexpr int kRowsPerScaleColumn = 32;
inline constexpr int kScaleBlockColumns = kScaleBlockRows / kRowsPerScaleColumn;

inline constexpr int kLoadWarp = 0;
inline constexpr int kMmaWarp = 1;
inline constexpr int kFirstEpilogueWarp = 2;
inline constexpr int kEpilogueWarps = 8;
inline constexpr int kThreads = 32 * (kFirstEpilogueWarp + kEpilogueWarps);

// A pair computes kTileRows x kColumns_ outputs.
template <class Op_, int kColumns_>
struct TileConfig {
  using Op = Op_;
  static constexpr int kColumns = kColumns_;
  static_assert(kColumns == 64 || kColumns == 128,
                "a tile's scales must be a block or half of one");

  // Each CTA holds its own rows of A and half the rows of B1 and B2, but the scales of all of them.
  static constexpr int kCtaWeightRows = kColumns / kPairCtas;

  struct Stage {
    alignas(1024) uint8_t a[kCtaRows * kStageRowBytes];
    alignas(1024) uint8_t b1[kCtaWeightRows * kStageRowBytes];
    alignas(1024) uint8_t b2[kCtaWeightRows * kStageRowBytes];
    uint8_t sfa[kStageScaleBytes], sfb1[kStageScaleBytes], sfb2[kStageScaleBytes];
  };
  static constexpr int kUpBytes = sizeof(Stage::b2) + sizeof(Stage::sfb2);
  static constexpr int kGateBytes = sizeof(Stage) - kUpBytes;

  // TMEM: | gate sums | up sums | stage 0: sfa, sfb1, sfb2 | stage 1 ... |. With scale columns of
  // its own for each stage, no copy can overwrite what an earlier MMA is still reading.
  static constexpr int kGateColumn = 0;
  static constexpr int kUpColumn = kColumns;
  static constexpr int kScalesColumn = 2 * kColumns;
  static constexpr int kOperandScaleColumns = kStepsPerStage * kScaleBlockColumns;
  static constexpr int kStageScaleColumns = 3 * kOperandScaleColumns;

  static constexpr int kBarrierBytes = 1024;
  static constexpr int kStages =
      std::min<int>((kSharedCapacityBytes - kBarrierBytes) / sizeof(Stage),
                    (ptx::kTmemColumns - kScalesColumn) / kStageScaleColumns);

  struct Shared {
    Stage stages[kStages];
    uint64_t gate_loaded[kStages], up_loaded[kStages], stage_free[kStages];
    uint64_t gate_done, up_done, sums_free;
    uint32_t tmem;
  };
  static_assert(sizeof(Shared) <= kSharedCapacityBytes);

  // Published B200 rates: one product's MMAs for a stage, and SiLU on a CTA's outputs at three
  // special-function operations for two outputs and 16 operations a cycle.
  static constexpr int kProductCycles = kColumns == 64 ? 174 : 256;
  static constexpr int kSiluCycles = kCtaRows * kColumns * 3 / 2 / 16;

  // The gate product finishes this many stages early: enough for the up product's remaining MMAs
  // to cover the SiLU, if the ring can hold them.
  static constexpr int kGateLeadStages = std::min(kStages, ceil_div(kSiluCycles, kProductCycles));
};

}  // namespace nvfp4::sm100
