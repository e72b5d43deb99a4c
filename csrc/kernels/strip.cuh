// A warp's sums in the kernels that keep mma.sync's fragments in registers, and their way to c.
//
// Weights are the MMA's 16 rows, and an octet of tokens its 8 columns. A strip is 16 columns of c
// on each of two sides: the gate and up, or with no gate two places in the tile. Lane 4g + q holds
// columns 2g and 2g + 1 for tokens 2q and 2q + 1, so eight lanes store one whole sector.
#pragma once

#include "orders/tiles.h"
#include "ptx/cluster.cuh"

namespace nvfp4 {

inline constexpr int kStripColumns = 16;

// x and y are a lane's first column for its two tokens, and z and w its second.
template <int kOctets>
using StripSums = float4[2][kOctets];

// A tile of kRows tokens by kColumns on each side.
template <class Op_, int kRows_, int kColumns_>
struct StripTile {
  using Op = Op_;
  using Epilogue = typename Op::Epilogue;
  static constexpr int kRows = kRows_, kColumns = kColumns_;
  static constexpr int kSecondSide = Epilogue::kGated ? 0 : kColumns;  // Its first column.
  using Order = TilesFor<Op, kRows, kSecondSide + kColumns>;

  // A Place's batch is that of its weights. Experts share one batch of tokens.
  static constexpr bool kRouted = kHasOrder<Op, Routed>;

  struct Output {
    typename Epilogue::Output* c;
    uint32_t n;
    typename Epilogue::Params epilogue;
  };

  static Output output(const typename Op::Problem& p) {
    return {static_cast<typename Epilogue::Output*>(p.c), uint32_t(p.n), Epilogue::params(p)};
  }

  // Stores the strip that starts at this row and column of the tile.
  template <int kOctets>
  __device__ static void store(const Output& out, const Epilogue& e, const Place& tile,
                               uint32_t first_row, uint32_t first_column,
                               const StripSums<kOctets>& sums) {
    const uint32_t lane = ptx::fresh_tid() % 32, top = first_row + lane % 4 * 2;
    const uint32_t column = tile.column + first_column + lane / 4 * 2;
    const int height = tile.rows - top;
    typename Epilogue::Output* const corner = out.c + (tile.c_row + top) * out.n + column;
    const auto below = [](int i) {
      return i / 2 * 8 + i % 2;
    };  // The lane's ith token, from `top`.
    const auto pair = [&](int side, int i) {
      const float4& sum = sums[side][i / 2];
      return i % 2 ? float2{sum.y, sum.w} : float2{sum.x, sum.z};
    };
    const auto put = [&](int i, uint32_t across, float left, float right) {
      auto* to = corner + uint64_t{out.n} * below(i) + across;
      if (below(i) < height) e.store(to, {left, right});
    };
    if (column >= out.n) return;

    // No load is skipped, so that none waits for another.
    typename Epilogue::Row rows[2 * kOctets];
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      rows[i] = e.row(tile.c_row + min(top + below(i), tile.rows - 1));
    }

    if constexpr (Epilogue::kGated) {
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i) {
        float2 gate = pair(0, i);
        const float2 up = pair(1, i);
        e.early(gate.x, gate.y, rows[i], rows[i]);
        put(i, 0, e.combine(gate.x, up.x, rows[i]), e.combine(gate.y, up.y, rows[i]));
      }
    } else {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const uint32_t across = side * kSecondSide;
        if (column + across >= out.n) return;
        const auto left = e.column(column + across), right = e.column(column + across + 1);
#pragma unroll
        for (int i = 0; i < 2 * kOctets; ++i) {
          const float2 sum = pair(side, i);
          put(i, across, e.finish(sum.x, rows[i], left), e.finish(sum.y, rows[i], right));
        }
      }
    }
  }
};

}  // namespace nvfp4
