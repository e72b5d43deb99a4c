// The tile of a CTA pair, and what it occupies in shared and tensor memory.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/pipeline.cuh"
#include "kernels/sm100/parts.cuh"
#include "ptx/tcgen05.cuh"

namespace nvfp4::sm100 {

inline constexpr int kMmaRows = kPairCtas * ptx::kTmemLanes;

// One MMA covers one block of scales, which takes a TMEM column for each 32 rows.
inline constexpr int kRowsPerScaleColumn = 32;
inline constexpr int kScaleBlockColumns = kScaleBlockRows / kRowsPerScaleColumn;

inline constexpr int kLoadWarp = 0;
inline constexpr int kMmaWarp = 1;
inline constexpr int kFirstEpilogueWarp = 2;
inline constexpr int kEpilogueWarps = 8;
inline constexpr int kThreads = 32 * (kFirstEpilogueWarp + kEpilogueWarps);

// Outputs leave in strips of 8 rows by one 128-byte line.
inline constexpr int kStripColumns = 64;
inline constexpr int kStripBytes = 8 * 128;

// Each of a pair's two products is kRows_ x kColumns_. The gate product finishes kLead_ stages
// before the up product, so that the SiLU can start, but those stages read A twice.
template <class Op_, int kRows_, int kColumns_, int kLead_>
struct TileConfig : Parts<Op_> {
  using Op = Op_;
  static constexpr int kRows = kRows_, kColumns = kColumns_, kLead = kLead_;
  static_assert(kColumns == 64 || kColumns == 128,
                "a tile's scales must be a block or half of one");

  // 192 rows leave the last 8 of every 32 lanes idle, and spread the work over more SMs.
  static constexpr bool kGathers = kRows == 192;
  static_assert(kGathers || kRows == kMmaRows);

  // The row in lane 8 * group of a CTA. Each further quarter of the lanes is 32 rows further on.
  //
  // TMA cannot split a 16-byte line of scales, which serves rows 32 apart. So three gathering CTAs
  // take 24 lines of a block each, and the one before them takes the 8 left over from all three.
  __device__ static bool takes_leftovers(uint32_t tile_row, int rank) {
    return kGathers && rank == 0 && tile_row % kScaleBlockRows == 0;
  }
  __device__ static uint32_t row_of(uint32_t tile_row, int rank, int group) {
    if (!kGathers) return tile_row + rank * ptx::kTmemLanes + group * 8;
    const uint32_t block = (tile_row + rank * 64) / kScaleBlockRows;
    return block * kScaleBlockRows +
           (takes_leftovers(tile_row, rank) ? 24 + group * 128 : group * 8);
  }

  // Without a gate, the second product is the next columns of c.
  static constexpr int kUpOffset = Op::Epilogue::kGated ? 0 : kColumns;
  static constexpr int kWidth = kColumns + kUpOffset;

  // Each CTA holds its own rows of A and half the rows of B1 and B2, but the scales of all of them.
  static constexpr int kCtaWeightRows = kColumns / kPairCtas;

  struct Stage {
    alignas(1024) uint8_t a[ptx::kTmemLanes * kStageRowBytes];
    alignas(1024) uint8_t b1[kCtaWeightRows * kStageRowBytes];
    alignas(1024) uint8_t b2[kCtaWeightRows * kStageRowBytes];
    uint8_t sfa[kStageScaleBytes], sfb1[kStageScaleBytes], sfb2[kStageScaleBytes];
  };
  static constexpr int kUpBytes = sizeof(Stage::b2) + sizeof(Stage::sfb2);
  static constexpr int kGateBytes =
      kUpBytes + (sizeof(Stage::a) + sizeof(Stage::sfa)) * kRows / kMmaRows;

  // TMEM: | gate sums | up sums | stage 0: sfa, sfb1, sfb2 | stage 1 ... |. With scale columns of
  // its own for each stage, no copy can overwrite what an earlier MMA is still reading.
  static constexpr int kGateColumn = 0;
  static constexpr int kUpColumn = kColumns;
  static constexpr int kScalesColumn = 2 * kColumns;
  static constexpr int kOperandScaleColumns = kStepsPerStage * kScaleBlockColumns;
  static constexpr int kStageScaleColumns = 3 * kOperandScaleColumns;

  static constexpr int kStrips = 2 * kColumns / kStripColumns;  // Of one warp.
  static constexpr int kSpareBytes = kSharedCapacityBytes - kEpilogueWarps * kStrips * kStripBytes;
  static constexpr int kStages = std::min<int>(
      kSpareBytes / sizeof(Stage), (ptx::kTmemColumns - kScalesColumn) / kStageScaleColumns);
  static_assert(kLead <= kStages, "the ring must hold the stages that await their up product");

  struct Shared {
    Stage stages[kStages];
    alignas(1024) uint8_t staging[kEpilogueWarps][kStrips * kStripBytes];
    uint64_t gate_loaded[kStages], up_loaded[kStages], stage_free[kStages];
    uint64_t gate_done, up_done, sums_free;
    uint32_t tmem;
  };
  static_assert(sizeof(Shared) <= kSharedCapacityBytes);

  // Published B200 rates: one product's MMAs for a stage, and SiLU on a CTA's outputs at three
  // special-function operations for two outputs and 16 operations a cycle.
  static constexpr int kProductCycles = kColumns == 64 ? 174 : 256;
  static constexpr int kSiluCycles = kRows / kPairCtas * kColumns * 3 / 2 / 16;

  // The strips whose SiLU the up product's last MMAs cover, to the nearest.
  static constexpr int kEarlyStrips =
      std::min(kStrips, (kLead * kProductCycles * kStrips + kSiluCycles / 2) / kSiluCycles);
};

}  // namespace nvfp4::sm100
