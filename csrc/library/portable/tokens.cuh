// The portable kernel's feed of 16-bit activations.
#pragma once

#include "library/activations.cuh"
#include "portable/feed.cuh"

namespace nvfp4::portable {

// A step of a row is 4 lines of 128 bytes. A lane multiplies one of them.
template <class Decode>
struct TokenFeed<Unpacked<Decode>> {
  struct Stage {
    uint4 vectors[4][8][8];  // By line, row and place.
  };
  uint32_t sources[2];

  // The 8 lanes that read together have two rows and four lines among them.
  __device__ static uint32_t place(uint32_t line, uint32_t row, uint32_t vector) {
    return vector ^ line ^ row % 2 * 4;
  }

  template <class Order>
  __device__ void aim(const Order& order, const Piece& piece, uint32_t first) {
    for (int i = 0; i < 2; ++i) {
      sources[i] = order.source(piece.first_row + min(first + lane() / 8 + 4 * i, piece.rows - 1));
    }
  }

  __device__ void load(Stage& to, const Problem& p, const Piece& piece, uint32_t first,
                       uint32_t k) const {
    for (int i = 0; i < 2; ++i) {
      const uint32_t row = lane() / 8 + 4 * i;
      const char* from = row_of(p.a, piece.batch, sources[i]) + (2 * k + lane() % 8 * 16);
      for (int line = 0; line < 4; ++line) {
        ptx::cp_async(to.vectors[line][row][place(line, row, lane() % 8)], from + 128 * line,
                      first + row < piece.rows && k + 64 * line < p.k);
      }
    }
  }

  struct Line {
    uint4 vectors[8];
    __device__ uint4 word(int i) const { return Unpacked<Decode>::arrange(vectors[i]); }
  };

  __device__ static Line read(const Stage& from) {
    const uint32_t row = lane() / 4, line = lane() % 4;
    Line own;
    for (int i = 0; i < 8; ++i) own.vectors[i] = from.vectors[line][row][place(line, row, i)];
    return own;
  }
};

}  // namespace nvfp4::portable
