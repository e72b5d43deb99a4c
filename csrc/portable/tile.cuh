// How the portable kernel cuts up its work.
#pragma once

#include "core/divisor.cuh"
#include "core/format.h"
#include "core/problem.h"

namespace nvfp4::portable {

inline constexpr int kStepK = 128;  // 16 bytes for each of the 4 lanes that share a row.
inline constexpr int kUnits = 4;    // The most in a piece.

// A unit is an MMA's 16 rows of weights: an octet from b1 and one from b2, or two from b1 if there
// is no gate. An octet is the 8 rows whose scales share a sector of 32 bytes.
__device__ inline uint32_t octet_row(uint32_t octet, int i) {
  return 2 * octet + octet / 16 * 96 + (i % 4 * 32 + i / 4);
}

// Rows of a, by units. The weights' batch is batch + expert, of which one is zero.
struct Piece {
  int batch, expert, first_row, rows;
  int first_unit, units;
};

struct Split {
  int teams, pieces;     // The teams of a CTA, and the pieces of the call.
  Divisor parts;         // The warps of a team.
  Divisor down, across;  // The pieces of a batch, along M and along N.
  int units, wider;      // The first `wider` pieces across have one unit more.
};

// Which rows a piece takes. The library has another such type, for experts.
struct Dense {
  explicit Dense(const Problem&) {}
  static int down(const Problem& p, int height) { return ceil_div(p.m, height); }
  static int groups(const Problem& p, int /*height*/) { return p.l; }
  __device__ int pieces(const Split& split) const { return split.pieces; }
  __device__ Piece rows(int group, int first_row, int m) const {
    return {group, 0, first_row, m - first_row};
  }
  __device__ int source(int row) const { return row; }
};

// Loads and decodes 8 rows of a.
template <class Activations>
struct Tokens;

template <class Op_, class Rows_, int kRows_, int kWarps_ = kRows_ < 32 ? 16 : 8, int kStages_ = 1>
struct Tile {
  using Op = Op_;
  using Rows = Rows_;
  using Feed = Tokens<typename Op::Activations>;
  static constexpr int kRows = kRows_, kGroups = kRows / 8, kWarps = kWarps_;
  static constexpr int kStages = kStages_;
  static constexpr int kGroupsAddedAtOnce = kGroups > 1 ? 2 : 1;

  struct Params {
    Problem p;
    Split split;
    Rows rows;
    typename Op::Epilogue::Params epilogue;
  };

  struct Stage {
    uint4 codes[kUnits][2][32];
    uint4 scales[32];  // A sector for each unit, octet and 64 of K.
    typename Feed::Stage tokens[kGroups];
  };

  // One for each warp.
  struct Shared {
    Stage stages[kStages];
    float4 sums[kGroupsAddedAtOnce][kUnits][34];  // The last two keep the banks apart.
  };

  __device__ static uint32_t octet(int unit, int side) {
    return Op::Epilogue::kGated ? unit : 2 * unit + side;
  }

  __device__ static Piece piece(const Params& params, int index) {
    const Split& split = params.split;
    const int strip = split.down.quotient(index), group = split.across.quotient(strip);
    const int column = strip - group * split.across.value;
    Piece piece = params.rows.rows(group, (index - strip * split.down.value) * kRows, params.p.m);
    piece.first_unit = column * split.units + min(column, split.wider);
    piece.units = split.units + (column < split.wider);
    return piece;
  }
};

}  // namespace nvfp4::portable
