// How the portable kernel cuts up its work.
#pragma once

#include "core/divisor.cuh"
#include "core/format.h"
#include "core/problem.h"

namespace nvfp4::portable {

using u32 = uint32_t;

constexpr int kStepK = 256;  // A whole line of each row, as L2 is short of requests.

// Rows of a, by units of the weights of batch + expert.
struct Piece {
  u32 batch, expert, first_row, rows, first_unit, units;
};

// The units of a strip, the most that a piece has room for, and the teams of the whole grid.
struct Sizes {
  u32 units, room, teams;
};

// Cuts strips of rows into pieces, for as few rounds of all the teams as can be, and those full.
struct Cut {
  u32 across, units, wider;  // The first `wider` pieces have one unit more.

  template <class Int>
  __host__ __device__ Cut(Int strips, Sizes all) {
    const Int rounds = (strips * ceil_div(all.units, all.room) - 1) / all.teams + 1;
    across = min(rounds * all.teams / strips, Int{all.units});
    units = all.units / across, wider = all.units % across;
  }

  __device__ Piece piece(u32 batch, u32 expert, u32 row, u32 rows, u32 x) const {
    return {batch, expert, row, rows, x * units + min(x, wider), units + (x < wider)};
  }
};

// The order of the pieces. The library has others.
struct Dense : Cut {
  static constexpr bool kOneRound = false, kHasGaps = false;  // A gap is a piece of no units.
  u32 pieces, m, height;
  Divisor down, right;

  static int64_t strips(const Problem& p, int64_t height) { return ((p.m - 1) / height + 1) * p.l; }

  Dense(const Problem& p, int height, Sizes sizes)
      : Cut(strips(p, height), sizes),
        pieces(strips(p, height) * across),
        m(p.m),
        height(height),
        down(ceil_div(p.m, height)),
        right(across) {}

  __device__ const Dense& open() const { return *this; }
  __device__ u32 source(u32 row) const { return row; }
  __device__ Piece at(u32 index) const {
    const u32 x = down.quotient(index), batch = right.quotient(x);
    const u32 row = (index - x * down.value) * height;
    return piece(batch, 0, row, m - row, x - batch * across);
  }
};

// One strip, and at most one piece for each team: the usual case with few tokens. It takes fewer
// registers, and fewer instructions before the first load.
struct Single : Dense {
  static constexpr bool kOneRound = true;
  using Dense::Dense;

  __device__ const Single& open() const { return *this; }
  __device__ Piece at(u32 index) const { return piece(0, 0, 0, m, index); }
};

// Loads and decodes a group of 8 rows of a.
template <class Activations>
struct TokenFeed;

using Octet = uint4[8 * 8];  // One step of 8 rows.

struct UnitStage {
  Octet codes[2];
  uint4 scales[2][8];  // A word for each 64 of K and each row.
};

template <class Op, class Order_, int kRows>
struct Tile : Op {
  using Order = Order_;
  using Tokens = TokenFeed<typename Op::Activations>;
  static constexpr int kGroups = kRows / 8;
  // As many as have the registers.
  static constexpr int kWarps = 20 - 4 * kGroups + 4 * Order::kOneRound;

  // Each 64 bytes cost 100 cycles when first read, so what the first loads need comes first.
  struct Params {
    Problem p;
    u32 strides[2];
    uint16_t parts, inverse;  // The warps of a team, and 2^15 over that, rounded up.
    Order order;
    u32 teams, room;
    typename Op::Epilogue::Params epilogue;
  };

  // Shared memory holds a stage for each warp. The rest is room for its sums, by unit.
  struct alignas(128) Stage {
    UnitStage units[2];
    typename Tokens::Stage tokens[kGroups];
  };
  using UnitSums = float4[kGroups][32];

  // An octet is the 8 rows whose scales share a sector: two neighbours, every 32 rows. A unit is an
  // MMA's 16 rows: an octet of b1 and one of b2, or two of b1 if there is no gate.
  __device__ static u32 row(u32 unit, int side, u32 i) {
    const u32 octet = Op::Epilogue::kGated ? unit : 2 * unit + side;
    return 2 * octet + octet / 16 * 96 + i % 4 * 32 + i / 4;
  }
};

}  // namespace nvfp4::portable
