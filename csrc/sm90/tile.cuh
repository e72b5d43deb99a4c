// The Hopper kernel's tile: its sizes, its shared memory, and where a CTA finds its own.
#pragma once

#include "core/tensor_map.h"
#include "ptx/tma.cuh"
#include "sm90/reader.cuh"

namespace nvfp4::sm90 {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupThreads = kWarpgroupWarps * 32;

// One wgmma accumulator has 64 rows of weights: B1's and B2's for a panel of 32 output columns.
inline constexpr int kPanelColumns = 32;

// CTAs come in pairs, and either way of pairing halves how much of A each decodes. Doing both
// would take clusters of four, and an H200 cannot run 32 of those at once.
enum class Pairing {
  kShareA,  // Two tiles side by side. Each CTA decodes half of the rows and copies them across.
  kSplitK,  // One tile. Each CTA sums half of K, then finishes half of the rows.
};

template <class Op_, int kRows_, int kColumns_, Pairing kPairing>
struct TileConfig {
  using Op = Op_;
  static constexpr int kRows = kRows_;        // Of A and of C.
  static constexpr int kColumns = kColumns_;  // Of C; rows of B1 and of B2.
  static constexpr bool kSplitsK = kPairing == Pairing::kSplitK;

  // What the pair covers, and one CTA's share of it.
  static constexpr int kPairColumns = kSplitsK ? kColumns : kPairCtas * kColumns;
  static constexpr int kPartsOfK = kSplitsK ? kPairCtas : 1;
  static constexpr int kDecodedRows = kSplitsK ? kRows : kRows / kPairCtas;
  static constexpr int kOutputRows = kRows / kPartsOfK;

  // Four consumers would have too few registers each, so four panels go to two.
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr int kPanelsEach = kPanels == 4 ? 2 : 1;
  static constexpr int kConsumers = kPanels / kPanelsEach;
  static constexpr int kThreads = (2 + kConsumers) * kWarpgroupThreads;

  // A thread's registers by role. A CTA starts with equal shares, in multiples of 8.
  static constexpr int kCourierRegisters = 24;
  static constexpr int kDecoderRegisters = 72;
  static constexpr int kConsumerRegisters =
      (65536 / kThreads / 8 * 8 * (2 + kConsumers) - kCourierRegisters - kDecoderRegisters) /
      kConsumers;

  // A width that does not divide 128 can straddle two blocks of scales.
  static constexpr int kWeightScaleBlocks = kScaleBlockRows % kColumns == 0 ? 1 : 2;

  // Packed operands for 256 of K, as TMA writes them.
  struct Stage {
    uint8_t a[kDecodedRows * kStageRowBytes];
    uint8_t b[2][kColumns * kStageRowBytes];
    uint8_t sfa[kStageScaleBytes];
    uint8_t sfb[2][kWeightScaleBlocks * kStageScaleBytes];
  };

  // A in fp16 for 64 of K, as wgmma reads it. There is one slot for each step of a stage.
  static constexpr int kSlotRowBytes = kStepK * sizeof(half);
  using Slot = uint8_t[kRows * kSlotRowBytes];

  static constexpr int kBarrierBytes = 1024;
  static constexpr int kStages = static_cast<int>(
      (kSharedCapacityBytes - kBarrierBytes - kStepsPerStage * sizeof(Slot)) / sizeof(Stage));

  struct Shared {
    Stage stages[kStages];
    Slot slots[kStepsPerStage];
    uint64_t a_loaded[kStages];
    uint64_t b_loaded[kStages];
    uint64_t slot_written[kStepsPerStage];
    uint64_t slot_ready[kStepsPerStage];
    uint64_t slot_consumed[kStepsPerStage];
    uint64_t peer_has_room[1];
    uint64_t peer_sums_arrived[kPanels];
  };

  static_assert(kDecodedRows % (8 * kWarpgroupWarps) == 0, "a warp decodes 8 rows at a time");
  static_assert(kStages >= 3, "consumers, decoder and TMA each work on a stage of their own");
  static_assert(sizeof(Stage) % 1024 == 0, "swizzled tiles start at multiples of 1024 bytes");
  static_assert(sizeof(Shared) <= kSharedCapacityBytes);
};

template <class Op>
struct Params {
  CUtensorMap a, sfa, b[2], sfb[2], c;
  int pairs_down, pairs_across;  // In one batch of C.
  int stages;                    // For each CTA. A stage past the end of K loads as zeros.
  ptx::CachePolicy cache_policy;
  typename Op::Epilogue::Params epilogue;
};

// Where one CTA's share lies.
struct Work {
  uint32_t rank;  // In the pair.
  uint32_t decoded_row, output_row, column, batch, first_stage;
};

// Rows vary fastest, so that CTAs which run together read the same weights.
template <class Tile>
__device__ Work find_work(const Params<typename Tile::Op>& params) {
  const unsigned pair = blockIdx.x / kPairCtas, strip = pair / params.pairs_down;
  Work work{};
  work.rank = blockIdx.x % kPairCtas;
  work.decoded_row = work.output_row = pair % params.pairs_down * Tile::kRows;
  work.column = strip % params.pairs_across * Tile::kPairColumns;
  work.batch = strip / params.pairs_across;
  if constexpr (Tile::kSplitsK) {
    work.first_stage = work.rank * params.stages;
    work.output_row += work.rank * Tile::kOutputRows;
  } else {
    work.decoded_row += work.rank * Tile::kDecodedRows;
    work.column += work.rank * Tile::kColumns;
  }
  return work;
}

}  // namespace nvfp4::sm90
