// The FP8 kernel's tile. It has the members of sm90::TileConfig that the shared parts read.
#pragma once

#include "core/tokens_fp8.cuh"
#include "kernels/sm90/tile.cuh"
#include "kernels/sm90_fp8/weights.cuh"
#include "orders/dense_tiles.cuh"
#include "orders/routed_tiles.cuh"

namespace nvfp4::sm90_fp8 {

using namespace sm90;

static_assert(kHalfK == Fp8::kLineK);

// A barrier for each pass in flight, which are counted over the whole launch. One for each slot
// would do, but every wait holds a consumer up for about 60 cycles.
struct PassBarriers {
  static constexpr uint32_t kCount = 8;
  uint64_t ring[kCount];

  __device__ uint32_t of(uint32_t pass) const { return shared_address(&ring[pass % kCount]); }
  __device__ void wait(uint32_t pass) const { ptx::mbarrier_wait(of(pass), pass / kCount % 2); }
};

// A pair of CTAs takes two tiles side by side, each of kRows_ tokens by 128 rows of weights.
template <class Op_, int kRows_, int kPasses_>
struct Fp8Tile {
  using Op = Op_;
  using Epilogue = typename Op::Epilogue;
  using Output = typename Epilogue::Output;
  static constexpr bool kRouted = kHasOrder<Op, Routed>;
  static_assert(std::is_same_v<typename Op::Tokens, Fp8>, "this kernel takes FP8 tokens");
  static_assert(kRouted || kHasOrder<Op, Dense>, "this kernel's order is dense or routed");

  static constexpr int kRows = kRows_, kOutputRows = kRows, kCtas = kPairCtas;
  static constexpr int kPasses = kPasses_, kPassRows = kRows / kPasses;
  static constexpr int kDecodedRows = kPassRows / kPairCtas;  // A CTA loads these for both.
  static constexpr bool kSharesA = true, kSplitsK = false, kSharesTiles = !kRouted;
  static constexpr int kGrain = 2;  // A stage's weights are rounded together, so it is never cut.

  static constexpr int kProducts = Epilogue::kGated ? 2 : 1;
  static constexpr int kConsumers = 2, kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kPanels = kConsumers, kPanelsEach = 1;
  static constexpr int kWidth = 2 * kPanels * kPanelColumns / kProducts;
  static constexpr int kOwnColumns = 2 * kPanelsEach / kProducts;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;
  static constexpr int kLoaderRegisters = 24, kConsumerRegisters = 240;
  static constexpr bool kHasSpareRegisters = kRows + kPassRows <= 320;  // Beside the sums.
  using Sums = float[kPanelsEach][kRows / 2];

  using Order = TilesFor<Op, kRows, kPairCtas * kWidth>;
  using WeightStage = PackedStage<kProducts, kWidth>;

  struct TokenFeed {
    using Params = CUtensorMap;

    static Params params(const Problem& p) {
      const int64_t stride = p.a.row_stride_bytes;
      return encode_tensor_map(p.a.data, CU_TENSOR_MAP_DATA_TYPE_UINT8, 1, {stride, p.m, 1},
                               {stride, stride * p.m}, {kHalfK, kDecodedRows},
                               CU_TENSOR_MAP_SWIZZLE_128B);
    }
  };

  static constexpr bool kHasTrays = true;
  static constexpr int kTrayRows = kRows / 2, kTrayColumns = kWidth / kConsumers;
  using Trays = uint16_t[kConsumers][kRows * kTrayColumns];
  using Factors = float[kConsumers][kRows];  // Those of the tokens.

  // A slot has half a stage of one pass. The slots take the rest of shared memory.
  using Slot = uint8_t[kPassRows * kHalfK];
  static constexpr int kStages = kPasses > 1 ? 2 : kRows > 128 ? 3 : 4;
  using Weights = PackedRing<WeightStage, kStages>;
  static constexpr int kFreeBytes = kSharedCapacityBytes - sizeof(Weights) - sizeof(Trays) -
                                    sizeof(Factors) - sizeof(Tables) - 512;
  static constexpr int kSlots =
      std::min<int>(kFreeBytes / sizeof(Slot), 2 * PassBarriers::kCount - 2);

  struct Shared {
    Weights weights;
    Slot slots[kSlots];
    Trays trays;
    Factors factors;
    Tables tables;
    PassBarriers pass_loaded, pass_done;
    uint64_t sums_sent[kConsumers], sums_arrived[kConsumers];
  };

  static_assert(kPassRows % 16 == 0 && kSlots >= 4 && sizeof(Shared) <= kSharedCapacityBytes);
};

}  // namespace nvfp4::sm90_fp8
