// How the portable kernel cuts up its work.
#pragma once

#include "core/divisor.cuh"
#include "core/format.h"
#include "core/problem.h"

namespace nvfp4::portable {

using u32 = uint32_t;

constexpr int kStepK = 256;  // A whole line of each row, as L2 is short of requests.
constexpr int kUnits = 4;    // The most in a piece.

// Rows of a, by units of the weights of batch + expert.
struct Piece {
  u32 batch, expert, first_row, rows, first_unit, units;
};

// Cuts strips of rows into pieces, for as few rounds of all the teams as can be, and those full.
struct Cut {
  u32 across, units, wider;  // The first `wider` pieces have one unit more.

  template <class Int>
  __host__ __device__ Cut(Int strips, u32 all, u32 teams) {
    const Int rounds = (strips * ceil_div(all, kUnits) - 1) / teams + 1;
    across = min(rounds * teams / strips, Int{all});
    units = all / across, wider = all % across;
  }

  __device__ Piece piece(u32 batch, u32 expert, u32 row, u32 rows, u32 x) const {
    return {batch, expert, row, rows, x * units + min(x, wider), units + (x < wider)};
  }
};

// The order of the pieces. The library has others.
struct Dense : Cut {
  Divisor down, right;
  u32 pieces, height, m;

  static int64_t strips(const Problem& p, int64_t height) { return ((p.m - 1) / height + 1) * p.l; }

  Dense(const Problem& p, int height, u32 units, u32 teams)
      : Cut(strips(p, height), units, teams),
        down(ceil_div(p.m, height)),
        right(across),
        pieces(strips(p, height) * across),
        height(height),
        m(p.m) {}

  __device__ const Dense& open() const { return *this; }
  __device__ u32 source(u32 row) const { return row; }
  __device__ Piece at(u32 index) const {
    const u32 x = down.quotient(index), batch = right.quotient(x);
    const u32 row = (index - x * down.value) * height;
    return piece(batch, 0, row, m - row, x - batch * across);
  }
};

// Loads and decodes a group of 8 rows of a.
template <class Activations>
struct TokenFeed;

template <class Op, class Order_, int kRows>
struct Tile : Op {
  using Order = Order_;
  using Tokens = TokenFeed<typename Op::Activations>;
  static constexpr int kGroups = kRows / 8,
                       kWarps =
                           kRows > (Op::Activations::kPacked && NVFP4_ARCH == 90 ? 16 : 8) ? 8 : 12;
  static constexpr int kAddedAtOnce = kGroups == 2 ? 2 : 1;

  struct Params {
    Problem p;
    u32 strides[2], teams;
    Divisor parts;  // The warps of a team.
    Order order;
    typename Op::Epilogue::Params epilogue;
  };

  // One for each warp.
  struct alignas(128) Shared {
    uint4 codes[kUnits][2][64], scales[2][32];
    typename Tokens::Stage tokens[kGroups];
    float4 sums[kAddedAtOnce][kUnits][33];
  };

  // An octet is the 8 rows whose scales share a sector: two neighbours, every 32 rows. A unit is an
  // MMA's 16 rows: an octet of b1 and one of b2, or two of b1 if there is no gate.
  __device__ static u32 row(u32 unit, int side, u32 i) {
    const u32 octet = Op::Epilogue::kGated ? unit : 2 * unit + side;
    return 2 * octet + octet / 16 * 96 + i % 4 * 32 + i / 4;
  }
};

}  // namespace nvfp4::portable
