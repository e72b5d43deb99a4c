// The portable kernel's feed of 16-bit activations.
#pragma once

#include "library/activations.cuh"
#include "portable/feed.cuh"

namespace nvfp4::portable {

// A step of a row is 4 lines of 128 bytes. A lane multiplies half a line in each half of the step.
template <class Decode>
struct TokenFeed<Unpacked<Decode>> {
  struct Stage {
    uint4 vectors[4][8][8];  // By line, row and place.
  };
  const char* values[2];

  // The 8 lanes that read together have two rows, two lines and both halves of a line among them.
  __device__ static uint32_t place(uint32_t line, uint32_t row, uint32_t vector) {
    return vector ^ line % 2 ^ row % 2 * 2;
  }

  template <class Order>
  __device__ void aim(const Problem& p, const Order& order, const Piece& piece, uint32_t first) {
    for (int i = 0; i < 2; ++i) {
      const uint32_t row = piece.first_row + min(first + lane() / 8 + 4 * i, piece.rows - 1);
      values[i] = row_of(p.a, piece.batch, order.source(row));
    }
  }

  __device__ void load(Stage& to, const Problem& p, uint32_t k, int rows) const {
    for (int i = 0; i < 2; ++i) {
      const int row = lane() / 8 + 4 * i;
      for (int line = 0; line < 4; ++line) {
        ptx::cp_async(to.vectors[line][row][place(line, lane() / 8, lane() % 8)],
                      values[i] + k * uint64_t{2} + 128 * line, row < rows && k + 64 * line < p.k);
      }
    }
  }

  __device__ static void read(const Stage& from, int half, uint4* x) {
    const uint32_t row = lane() / 4, line = lane() / 2 % 2;
    for (int i = 0; i < 4; ++i) {
      x[i] = Unpacked<Decode>::arrange(
          from.vectors[2 * half + line][row][place(line, row, lane() % 2 * 4 + i)]);
    }
  }
};

}  // namespace nvfp4::portable
