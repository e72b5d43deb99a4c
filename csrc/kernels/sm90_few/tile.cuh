// The sizes of the kernel for few tokens, its argument and its shared memory.
#pragma once

#include "core/divisor.cuh"
#include "core/operation.h"
#include "core/pipeline.cuh"
#include "core/scaled_problem.h"
#include "core/tokens_16bit.cuh"
#include "ptx/cluster.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/tma.cuh"

namespace nvfp4::sm90_few {

using ptx::shared_address;
using u32 = uint32_t;

inline constexpr int kWarpgroupWarps = 4, kWarpgroupThreads = 32 * kWarpgroupWarps;
inline constexpr int kPanelRows = 64, kMostWays = 4, kMostSlots = 12;

// How a call is cut. The host chooses it, so one instance of the kernel serves every width.
struct Cut {
  u32 panels;  // In a tile.
  u32 ways;    // The consumers that share a panel, and take its stages in turn.
  u32 splits;  // The CTAs of a cluster, which share a tile and have a part of K each.

  __host__ __device__ u32 consumers() const { return panels * ways; }

  // As a config's variant.
  int packed() const { return panels << 8 | ways << 4 | splits; }
  static Cut of(u32 packed) { return {packed >> 8, packed >> 4 & 15, packed & 15}; }
};

// One stage of a panel.
struct PanelStage {
  alignas(1024) uint8_t codes[kPanelRows * kStageRowBytes];
  uint8_t scales[kPanelRows * kStageK / 16];
};

// The last is the first of 12: one for each strip of the three panels that can have several ways.
enum NamedBarrier { kFeedersMayStart = 1, kConsumersMayStart, kRingIsRead, kWaysMeet };

// There is one of each kind for each warp, which sets them up.
struct alignas(1024) Barriers {
  uint64_t tokens_loaded[32], free[32];  // By slot.
  uint64_t ready[32];                    // By panel and slot.
  uint64_t sums_arrived[32];             // By a consumer's warp.
};

// Fewer consumers have more registers each.
template <class Op_, int kTokens_, int kMostConsumers_>
struct TileConfig {
  using Op = Op_;
  using Epilogue = typename Op::Epilogue;
  static_assert(kHasOrder<Op, Dense> && !Op::Tokens::kPacked, "this kernel takes 16-bit tokens");

  static constexpr int kTokens = kTokens_, kOctets = ceil_div(kTokens, 8), kRows = 8 * kOctets;
  static constexpr bool kGated = Epilogue::kGated;
  static constexpr int kProducts = kGated ? 2 : 1;
  static constexpr int kPanelColumns = kPanelRows / kProducts;

  // A panel has the same strip of columns from each quarter of a block of 128, since their scales
  // lie together: see scale_word_offset. Each warp of a consumer multiplies one strip.
  static constexpr int kStripColumns = kPanelColumns / kWarpgroupWarps;
  static constexpr int kBlockPanels = kScaleBlockRows / kPanelColumns;

  // A thread's column in its strip. It has that of gate and up, or with no gate that and the next.
  // Quads that load together are 2 rows apart, so that the swizzle sends them to different banks.
  __device__ static u32 own_column() {
    const u32 quad = threadIdx.x % 32 / 4;
    return kGated ? quad % 2 * 2 + quad / 2 % 2 + quad / 4 * 4 : 2 * quad;
  }

  static constexpr bool kTokensByTma = kTokens > 1;

  // The arrangers of a shift share a stage. One token is too little to share, so they take turns.
  static constexpr int kLoaders = kRows <= 32 ? 2 : 1, kShifts = kTokens == 1 ? 2 : 1;
  static constexpr int kArrangers = (kWarpgroupWarps - kLoaders) / kShifts;

  // With registers to spare, a consumer decodes further ahead of the tensor cores, and loads a
  // whole stage at once. One other instance can do the second without spilling.
  static constexpr int kMostConsumers = kMostConsumers_;
  static constexpr bool kRoomy = kRows <= 16 && kMostConsumers <= 4;
  static constexpr bool kLoadsAhead =
      kRoomy || (kGated && kRows == 16 && std::is_same_v<typename Op::Tokens, Bfloat16>);

  // A slot of the ring holds one stage: the tokens, step by step, and then each panel.
  static constexpr int kTokenRowBytes = 2 * kScaleBlockK, kTokenStepBytes = kRows * kTokenRowBytes;
  static constexpr int kTokenBytes = kStepsPerStage * kTokenStepBytes;

  // A thread's sums come in fours, one for each 8 tokens: its first row of weights for tokens 2c
  // and 2c + 1, where c is its place in its quad, and then its second row for the same two.
  using Sums = float[4 * kOctets];
  static constexpr bool kSumsOverwriteRing = kRows > 16;
};

// Calls visit(four, octet) for each octet that has a bit in `octets`.
template <class Tile, class Visit>
__device__ void for_each_octet(typename Tile::Sums& sums, u32 octets, Visit visit) {
#pragma unroll
  for (int i = 0; i < Tile::kOctets; ++i) {
    if (octets >> i & 1) visit(&sums[4 * i], i);
  }
}

// Shared memory has the barriers, the ring, and then these. All are in bytes.
struct Layout {
  u32 slots, slot_bytes;
  u32 sums;                 // What ways hand each other, by consumer, octet and thread.
  u32 inbox, parcel_bytes;  // What the cluster's CTAs send, as a parcel from each warp.
  u32 factors;              // One for each slot. See one_token.cuh.
};

template <class Tile>
struct Params {
  Cut cut;
  Layout layout;
  Divisor splits, panels;
  u32 stages, m, n, k;
  u32 prefetchers, lead;    // See loader.cuh.
  u32 octets_of_first_way;  // A bit for each that it adds up. The next way has the next octets.
  uint16_t* c;
  Operand weights[Tile::kProducts];
  typename Tile::Epilogue::Params epilogue;
  std::conditional_t<Tile::kTokensByTma, CUtensorMap, const uint4*> tokens;
  CUtensorMap codes[Tile::kProducts], scales[Tile::kProducts];
};

// What every role is given.
template <class Tile>
struct Cta {
  const Params<Tile>& params;
  uint8_t* shared;
  const Cut& cut = params.cut;
  const Layout& layout = params.layout;
  Barriers& barriers = *reinterpret_cast<Barriers*>(shared);
  const u32 tile = params.splits.quotient(blockIdx.x), rank = blockIdx.x - tile * cut.splits;
  const u32 first_stage = params.splits.quotient(rank * params.stages);
  const u32 end_stage = params.splits.quotient((rank + 1) * params.stages);

  __device__ uint8_t* tokens(u32 slot) const {
    return shared + sizeof(Barriers) + slot * layout.slot_bytes;
  }
  __device__ u32 panel(u32 slot, u32 i) const {
    return shared_address(tokens(slot)) + Tile::kTokenBytes + i * sizeof(PanelStage);
  }
  __device__ u32 ready(u32 slot, u32 i) const {
    return shared_address(&barriers.ready[i * layout.slots + slot]);
  }

  // An arranger's warp has written its part of a slot.
  __device__ void publish_tokens(u32 slot) const {
    const u32 lane = threadIdx.x % 32;
    ptx::fence_proxy_async();
    __syncwarp();
    ptx::mbarrier_arrive_if(lane < cut.panels, ready(slot, lane));
  }

  // Calls visit(stage, slot, phase) for every `skip`th of this CTA's stages, from its `first`. The
  // ring is a multiple of `skip` long, so whoever waits on a slot sees every one of its phases.
  template <class Visit>
  __device__ void for_each_stage(u32 first, u32 skip, Visit visit) const {
    u32 slot = first, phase = 0;
#pragma unroll 1
    for (u32 stage = first_stage + first; stage < end_stage; stage += skip) {
      visit(stage, slot, phase);
      if ((slot += skip) >= layout.slots) slot = first, phase ^= 1;
    }
  }
};

// Where a consumer's warp stands.
template <class Tile>
struct Seat {
  u32 consumer, strip, way, panel;
  u32 column;  // Of c, for this thread's first row of weights.

  __device__ Seat(const Cta<Tile>& cta, u32 warp)
      : consumer(warp / kWarpgroupWarps),
        strip(warp % kWarpgroupWarps),
        way(cta.params.panels.quotient(consumer)),
        panel(consumer - way * cta.cut.panels) {
    const u32 of_all = cta.tile * cta.cut.panels + panel;
    column = of_all / Tile::kBlockPanels * kScaleBlockRows + strip * 32 +
             of_all % Tile::kBlockPanels * Tile::kStripColumns + Tile::own_column();
  }
};

}  // namespace nvfp4::sm90_few
