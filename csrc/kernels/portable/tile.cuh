// The portable kernel's sizes, its argument and its shared memory.
#pragma once

#include "kernels/portable/cut.cuh"
#include "kernels/portable/parts.cuh"

namespace nvfp4::portable {

// A stage of one unit of weights.
struct UnitStage {
  OctetCodes codes[2];
  uint4 scales[2][8];
};

// A tile is at most kRows tokens high.
template <class Op_, int kRows, class Order_ = typename Parts<Op_>::Tiles>
struct TileConfig : Parts<Op_> {
  using Op = Op_;
  using Order = Order_;
  using Epilogue = typename Op::Epilogue;
  static constexpr int kOctets = kRows / 8;
  // As many as have the registers.
  static constexpr int kMostWarps = 20 - 4 * kOctets + 4 * Order::kOneRound;

  // Each 64 bytes cost 100 cycles when first read, so what the first loads need comes first.
  struct Params {
    Problem p;
    u32 weight_strides[2];
    uint16_t team_warps, inverse;  // The second is 2^15 over the first, rounded up.
    Order order;
    u32 teams, room;
    typename Epilogue::Params epilogue;
  };

  // Shared memory holds these for each warp. The rest is room for the warps' sums.
  struct alignas(128) Buffers {
    UnitStage units[2];
    typename Parts<Op>::TokenFeed::Stage tokens[kOctets];
  };
  using UnitSums = float4[kOctets][32];

  // Row i of a unit's first or second octet.
  //
  // An octet of weights is the 8 rows whose scales share a 32-byte sector: two neighbours, every 32
  // rows. So a cut between units wastes no sector.
  __device__ static u32 weight_row(u32 unit, int side, u32 i) {
    const u32 octet = Epilogue::kGated ? unit : 2 * unit + side;
    return 2 * octet + octet / 16 * 96 + i % 4 * 32 + i / 4;
  }
};

}  // namespace nvfp4::portable
