// The Hopper kernel's tile: its sizes, its shared memory, and where a CTA finds its own part.
#pragma once

#include "kernels/sm90/parts.cuh"
#include "kernels/sm90/ring.cuh"
#include "kernels/sm90/schedule.cuh"

namespace nvfp4::sm90 {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupThreads = kWarpgroupWarps * 32;

// A panel is one wgmma accumulator. It has 64 rows of weights: B1's and B2's for 32 columns of C.
inline constexpr int kPanelColumns = 32;

// Either way of pairing CTAs halves how much of A each decodes. Doing both would take clusters of
// four, and an H200 cannot run 32 of those at once.
enum Pairing {
  kAlone,
  kShareA,  // Two tiles side by side. Each CTA decodes half of the rows and copies them across.
  kSplitK,  // One tile, and no more. Each CTA sums half of K, then finishes half of the rows.
};

template <class Op_, int kRows_, int kColumns, Pairing kPairing, bool kMayShare>
struct TileConfig {
  using Op = Op_;
  using Epilogue = typename Op::Epilogue;
  using Decode = typename Op::Tokens::Decode;

  static constexpr bool kRouted = kHasOrder<Op, Routed>;
  static_assert(kRouted ? !Op::Tokens::kPacked && kPairing != kSplitK : kHasOrder<Op, Dense>,
                "this kernel is dense, or gathers 16-bit tokens for whole tiles");

  static constexpr int kRows = kRows_;
  static constexpr bool kSharesA = kPairing == kShareA;
  static constexpr bool kSplitsK = kPairing == kSplitK;
  static constexpr bool kSharesTiles = !kSplitsK && !kRouted && kMayShare;
  // Only the tiles that a short K takes have the code for a last step of its own. See folds().
  static constexpr bool kFolds = Op::Tokens::kPacked && kSharesA && kColumns == 128;
  static constexpr int kCtas = kPairing == kAlone ? 1 : kPairCtas;
  static constexpr int kDecodedRows = kSharesA ? kRows / kPairCtas : kRows;
  static constexpr int kOutputRows = kSplitsK ? kRows / kPairCtas : kRows;

  // With one product, a panel's 64 rows of weights are 64 columns of C.
  static constexpr int kProducts = Epilogue::kGated ? 2 : 1;
  static constexpr int kWidth = 2 * kColumns / kProducts;
  // Four consumers have the registers only for a low tile.
  static constexpr int kPanels = kColumns / kPanelColumns,
                       kPanelsEach = kPanels == 4 && kRows > 32 ? 2 : 1;
  static constexpr int kConsumers = kPanels / kPanelsEach;
  static constexpr int kOwnColumns = 2 * kPanelsEach / kProducts;  // A thread's. They adjoin.
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kThreads = (2 + kConsumers) * kWarpgroupThreads;

  // A thread's sums come in fours. Those at 4i are the first product for rows 8i + 2c and
  // 8i + 2c + 1 of the slot, then the second for the same two, where c is its place in its quad.
  using Sums = float[kPanelsEach][kRows / 2];

  using Order = TilesFor<Op, kRows, kSharesA ? kPairCtas * kWidth : kWidth>;
  using TokenFeed = TokenFeedFor<typename Op::Tokens, kDecodedRows, (kRows > 96 ? 2 : 3)>;
  using WeightStage = PackedStage<kProducts, kWidth>;

  // A thread's registers by role. A CTA starts with equal shares. All are multiples of 8.
  static constexpr int kFeederRegisters = 24, kDecoderRegisters = TokenFeed::kRegisters;
  static constexpr int kConsumerRegisters =
      (65536 / kThreads / 8 * 8 * (2 + kConsumers) - kFeederRegisters - kDecoderRegisters) /
      kConsumers / 8 * 8;

  // A, decoded, for 64 of K, as wgmma reads it. There is one slot for each step of a stage.
  static constexpr int kSlotRowBytes = 128;
  using Slot = uint8_t[kRows * kSlotRowBytes];

  // A tray holds a consumer's outputs on their way to c. See output.cuh.
  using Output = typename Epilogue::Output;
  static constexpr bool kHasTrays =
      Epilogue::kGated && !kRouted && kRows > 64 && kRows <= 128 * 128 / kColumns;
  static constexpr int kTrayRows = kOutputRows;  // Sent at a time.
  static constexpr int kTrayColumns = kPanelsEach * kPanelColumns;
  using Trays = uint16_t[kConsumers][kHasTrays ? kOutputRows * kTrayColumns : 0];

  // A tile is cut along K at multiples of this many halves of a stage. Where memory is the limit,
  // loads must take whole lines of 128 bytes.
  static constexpr int kGrain = kRows > 64 ? 1 : 2;

  static constexpr int kBarrierBytes = (kHasTrays ? 2 : 3) * 1024;  // At most, with their padding.
  static constexpr int kStages =  // Three are needed, whether or not that much is left over.
      std::max<int>(3, (kSharedCapacityBytes - kBarrierBytes - sizeof(Trays) -
                        sizeof(typename TokenFeed::Shared) - kStepsPerStage * sizeof(Slot)) /
                           sizeof(WeightStage));
  using Weights = PackedRing<WeightStage, kStages>;

  struct Shared {
    Weights weights;
    Slot slots[kStepsPerStage];
    Trays trays;
    typename TokenFeed::Shared a;
    uint64_t slot_written[kStepsPerStage], slot_ready[kStepsPerStage],
        slot_consumed[kStepsPerStage];
    uint64_t peer_has_room[1], sums_sent[kConsumers], sums_arrived[kConsumers];
  };

  static_assert(kRows % 16 == 0);
  static_assert(sizeof(Shared) <= kSharedCapacityBytes);
};

template <class Tile>
struct Params {
  typename Tile::WeightStage::Maps weights;
  CUtensorMap tray_map;
  ptx::CachePolicy weight_policy, a_policy;
  typename Tile::Order order;
  Schedule schedule;
  typename Tile::TokenFeed::Params a;
  typename Tile::Output* c;
  int n;
  void* workspace;  // For the sums of shared tiles. See exchange.cuh.
  uint64_t ticket;
  typename Tile::Epilogue::Params epilogue;
};

// What every role is given.
template <class Tile>
struct Cta {
  const Params<Tile>& params;
  typename Tile::Shared& shared;
  const uint32_t worker = blockIdx.x / Tile::kCtas, rank = blockIdx.x % Tile::kCtas;

  template <bool kOnlyFirst = false, class Visit>
  __device__ void for_each_piece(Visit visit) const {
    if constexpr (Tile::kSplitsK) {
      const uint32_t halves = (params.schedule.tile_grains.value + 1) / 2 * Tile::kGrain;
      visit(Piece{worker, rank * halves, halves});  // Past K, all is zero.
    } else if constexpr (!Tile::kSharesTiles) {
      for (uint32_t tile = worker; tile < params.order.size(); tile += gridDim.x / Tile::kCtas) {
        visit(Piece{tile, 0, params.schedule.tile_halves});
        if (kOnlyFirst) return;
      }
    } else {
      params.schedule.template for_each<Tile::kGrain, kOnlyFirst>(worker, params.order.size(),
                                                                  visit);
    }
  }

  __device__ Place locate(uint32_t tile) const {
    Place place = params.order.locate(tile);
    if (Tile::kSharesA) place.column += rank * Tile::kWidth;
    return place;
  }

  // Whether a piece's last half is done in one step. See RowShare::fold.
  __device__ bool folds(uint32_t halves) const {
    return Tile::kFolds && halves == params.schedule.folded_halves;
  }

  // The first row of a tile, and of a slot, that this CTA decodes.
  __device__ uint32_t first_decoded_row() const {
    return Tile::kSharesA ? rank * Tile::kDecodedRows : 0;
  }

  // Where K is split, a slot begins with the rows that this CTA will finish.
  __device__ uint32_t source_row(uint32_t row) const {
    return Tile::kSplitsK ? (row + rank * Tile::kOutputRows) % Tile::kRows : row;
  }

  __device__ uint32_t own_rows(int step) const {
    return shared_address(&shared.slots[step][first_decoded_row() * Tile::kSlotRowBytes]);
  }
};

// The phase of each half's two slots. They differ once a piece has ended half way through a stage.
struct SlotPhases {
  uint32_t of_half[2] = {};
};

}  // namespace nvfp4::sm90
