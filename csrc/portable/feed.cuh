// A warp's loads. A copy brings 128 bytes of each of 4 rows, or zeros from outside the operands.
#pragma once

#include "core/decode.cuh"
#include "portable/tile.cuh"
#include "ptx/mma.cuh"

namespace nvfp4::portable {

__device__ inline u32 lane() { return threadIdx.x % 32; }

// Places in 8 rows of 8 vectors. Odd rows have their halves swapped, to keep the banks apart.
__device__ inline u32 copied(int i) { return 32 * i + (lane() ^ lane() / 2 & 4); }
__device__ inline u32 own(int half) { return lane() / 4 * 8 + (lane() % 8 ^ 4 * half); }

__device__ inline auto row_of(const Operand& x, u32 batch, u32 row) {
  return (const char*)x.data + batch * x.batch_stride_bytes + row * x.row_stride_bytes +
         lane() % 8 * 16;
}

__device__ inline auto scales_of(const Operand& x, u32 batch, u32 row, u32 k) {
  return (const char*)x.scales + batch * x.scales_batch_stride_bytes + uint64_t{row / 128 * 8} * k +
         scale_word_offset(row % 128);
}

template <>
struct TokenFeed<Nvfp4> {
  struct Stage {
    uint4 codes[64];
    ushort2 scales[32];
  };
  const char *codes, *scales;

  __device__ void aim(const Problem& p, const Dense&, const Piece& piece, u32 row) {
    row += piece.first_row;
    codes = row_of(p.a, piece.batch, row + lane() / 8);
    scales = scales_of(p.a, piece.batch, row + lane() / 4, p.k) + lane() % 4 * 512;
  }

  __device__ void load(Stage& to, const Problem& p, u32 k, int rows) const {
    const int i = lane();
    for (int row : {0, 4}) {
      ptx::cp_async(to.codes[copied(row / 4)], codes + k / 2 + row * p.a.row_stride_bytes,
                    row + i / 8 < rows && k + i % 8 * 32 < p.k);
    }
    ptx::cp_async(to.scales[i], scales + k * 8ull, i / 4 < rows && k + i % 4 * 64 < p.k);
  }

  __device__ static void read(const Stage& from, int half, uint4* x) {
    const uint4 codes = from.codes[own(half)];
    const auto scales = ToFloat16::scales((&from.scales->x)[lane() + (lane() & 28) + 4 * half]);
    for (int i = 0; i < 4; ++i) x[i] = ToFloat16::word((&codes.x)[i], scales, i / 2);
  }
};

// Runs a step ahead of the multiplication, from one piece into the next.
template <class Tile, class Order>
struct Feed {
  const typename Tile::Params& params;
  const Problem& p;
  const Order& order;
  typename Tile::Shared& stage;
  u32 index, first_k, k, rows, units, weight_rows[kUnits];
  const char *codes[2], *scales;
  typename Tile::Tokens tokens[Tile::kGroups];

  __device__ void aim() {
    k = p.k;
    if (index >= order.pieces) return;
    const Piece piece = order.at(index);
    const u32 batch = piece.batch + piece.expert, side = lane() / 4 % 2;
    k = first_k, rows = piece.rows, units = piece.units;
    for (int u = 0; u < kUnits; ++u) {
      weight_rows[u] = u < units ? Tile::row(piece.first_unit + u, 0, lane() / 8) : p.n;
    }
    for (int i : {0, 1}) codes[i] = row_of(i ? p.b2 : p.b1, batch, Tile::row(0, i, 0)) + k / 2;
    const u32 row = Tile::row(piece.first_unit + lane() / 8, side, lane() % 2 * 4);
    scales = scales_of(side ? p.b2 : p.b1, batch, row, p.k) + (lane() & 2) * 256;
    for (int g = 0; g < Tile::kGroups; ++g) tokens[g].aim(p, order, piece, 8 * g);
  }

  __device__ void load_scales_and_tokens() const {
    for (int half : {0, 1}) {
      ptx::cp_async(stage.scales[half][lane()], scales + k * 8ull + half * 1024,
                    lane() / 8 < units && k + half * 128 + (lane() & 2) * 32 < p.k);
    }
    for (int g = 0; g < Tile::kGroups; ++g) tokens[g].load(stage.tokens[g], p, k, rows - 8 * g);
  }

  __device__ void load_unit(int u) const {
    for (int i = 0; i < 4; ++i) {
      const uint64_t row = weight_rows[u] + i % 2;
      ptx::cp_async(stage.codes[u][i / 2][copied(i % 2)],
                    codes[i / 2] + row * params.strides[i / 2],
                    weight_rows[u] < p.n && k + lane() % 8 * 32 < p.k);
    }
  }

  __device__ void advance() {
    const u32 step = params.parts.value * kStepK;
    codes[0] += step / 2, codes[1] += step / 2;
    if ((k += step) >= p.k) index += params.teams, aim();
  }
};

}  // namespace nvfp4::portable
