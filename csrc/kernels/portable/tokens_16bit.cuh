// Loads one octet of 16-bit tokens, from any rows. See PackedTokens for what such a feed offers.
#pragma once

#include "kernels/portable/cut.cuh"
#include "ptx/mma.cuh"

namespace nvfp4::portable {

// A stage of a row is 4 lines of 128 bytes. A lane multiplies one of them.
template <class Tokens>
struct WideTokens {
  struct Stage {
    uint4 vectors[4][8][8];  // By line, row and slot.
  };
  u32 sources[2];  // The rows of a that this lane copies from.

  // The 8 lanes that read together have two rows and four lines among them.
  __device__ static u32 slot(u32 line, u32 row, u32 vector) { return vector ^ line ^ row % 2 * 4; }

  template <class Order>
  __device__ void aim(const Order& order, const Place& tile, u32 first) {
    for (int i = 0; i < 2; ++i) {
      sources[i] = order.source(tile.first_row + min(first + lane() / 8 + 4 * i, tile.rows - 1));
    }
  }

  __device__ void load(Stage& to, const Problem& p, const Place& tile, u32 first, u32 k) const {
    for (int i = 0; i < 2; ++i) {
      const u32 row = lane() / 8 + 4 * i;
      const char* from = row_of(p.a, tile.batch, sources[i]) + (2 * k + lane() % 8 * 16);
      for (int line = 0; line < 4; ++line) {
        ptx::cp_async(to.vectors[line][row][slot(line, row, lane() % 8)], from + 128 * line,
                      first + row < tile.rows && k + 64 * line < p.k);
      }
    }
  }

  struct Line {
    uint4 vectors[8];
    __device__ uint4 word(int i) const { return Tokens::arrange(vectors[i]); }
  };

  __device__ static Line read(const Stage& from) {
    const u32 row = lane() / 4, line = lane() % 4;
    Line own;
    for (int i = 0; i < 8; ++i) own.vectors[i] = from.vectors[line][row][slot(line, row, i)];
    return own;
  }
};

}  // namespace nvfp4::portable
