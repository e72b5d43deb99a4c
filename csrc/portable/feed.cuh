// A warp's loads. A copy brings 128 bytes of each of 4 rows, or zeros from outside the operands.
#pragma once

#include "core/decode.cuh"
#include "portable/tile.cuh"
#include "ptx/cluster.cuh"
#include "ptx/mma.cuh"

namespace nvfp4::portable {

__device__ inline u32 lane() { return threadIdx.x % 32; }

// Where a lane copies to in an octet. Odd rows swap their vectors in pairs, to spread the banks.
__device__ inline u32 copied(int i) { return 32 * i + (lane() ^ lane() / 8 % 2); }

// A lane's share of an octet: 64 codes of one row, and their scales.
template <class Decode>
struct Share {
  uint4 codes[2];
  u32 scales;

  __device__ static Share of(const Octet& octet, const void* scales) {
    const u32 own = 2 * lane() + lane() / 4 % 2;
    return {{octet[own], octet[own ^ 1]}, ((const u32*)scales)[lane() % 4 * 8 + lane() / 4]};
  }

  __device__ uint4 word(int i) const {
    return Decode::word((&codes[i / 4].x)[i % 4], Decode::scales(scales >> i / 4 * 16), i & 2);
  }
};

__device__ inline auto row_of(const Operand& x, u32 batch, u32 row) {
  return (const char*)x.data + batch * x.batch_stride_bytes + row * x.row_stride_bytes;
}

__device__ inline auto scales_of(const Operand& x, u32 batch, u32 k) {
  return (const char*)x.scales + batch * x.scales_batch_stride_bytes + k * 8ull;
}

template <>
struct TokenFeed<Nvfp4> {
  struct Stage {
    Octet codes;
    u32 scales[32];
  };

  __device__ void aim(const Dense&, const Piece&, u32) {}

  // It keeps no address, as 16 tokens leave no register for one.
  __device__ void load(Stage& to, const Problem& p, const Piece& piece, u32 first, u32 k) const {
    const u32 lane = ptx::fresh_tid() % 32, row = piece.first_row + first;
    const char* codes = row_of(p.a, piece.batch, row + lane / 8) + (k / 2 + lane % 8 * 16);
    for (int i : {0, 4}) {
      ptx::cp_async(to.codes[copied(i / 4)], codes + i * p.a.row_stride_bytes,
                    first + i + lane / 8 < piece.rows && k + lane % 8 * 32 < p.k);
    }
    const char* scales = scales_of(p.a, piece.batch, k) + uint64_t{row / 128 * 8} * p.k;
    ptx::cp_async(to.scales[lane],
                  scales + (scale_word_offset(row) + lane % 8 * 16 + lane / 8 * 512),
                  first + lane % 8 < piece.rows && k + lane / 8 * 64 < p.k);
  }

  __device__ static auto read(const Stage& from) {
    return Share<ToFloat16>::of(from.codes, from.scales);
  }
};

// For each step of each of a warp's pieces, it requests the tokens and then each unit. It stays two
// requests ahead of the multiplication.
template <class Tile, class Order>
struct Feed {
  const typename Tile::Params& params;
  const Problem& p;
  const Order& order;
  typename Tile::Stage& stage;
  u32 index, first_k, k = p.k;  // Once k is past K, all has been requested.
  u32 filling, reading;         // Which of the stage's units, in bytes.
  u32 units_left, row, end_row;
  Piece piece;
  const char *codes[2], *scales;
  typename Tile::Tokens tokens[Tile::kGroups];

  __device__ UnitStage& take_turn(u32& offset) const {
    offset ^= sizeof(UnitStage);
    return *(UnitStage*)((char*)stage.units + offset);
  }

  // Moves to the first piece from `index` on.
  __device__ void aim() {
    for (;; index += params.teams) {
      if (index >= order.pieces) return;
      piece = order.at(index);
      if (!Tile::Order::kHasGaps || piece.units) break;
    }
    k = first_k;
    const u32 batch = piece.batch + piece.expert, second = Tile::row(0, 1, 0);
    codes[0] = row_of(p.b1, batch, 0) + (k / 2 + lane() % 8 * 16);
    codes[1] = row_of(p.b2, batch, second) + (k / 2 + lane() % 8 * 16);
    const char *b1 = scales_of(p.b1, batch, k), *b2 = scales_of(p.b2, batch, k) + second * 16;
    scales = (lane() & 8 ? b2 : b1) + (lane() / 2 % 4 * 512 + copied(0) % 2 * 16);
    for (int g = 0; g < Tile::kGroups; ++g) tokens[g].aim(order, piece, 8 * g);
  }

  __device__ void load_tokens() {
    for (int g = 0; g < Tile::kGroups; ++g) tokens[g].load(stage.tokens[g], p, piece, 8 * g, k);
    units_left = piece.units, row = Tile::row(piece.first_unit, 0, 0);
    end_row = k + lane() % 8 * 32 < p.k ? p.n : 0;
  }

  __device__ void load_unit() {
    // This is copied(0), ending in an operation that ptxas cannot split. See cp_async_once.
    const u32 to = ptx::shared_address(take_turn(filling).codes[0] + lane()) ^ lane() / 8 % 2 * 16;
    const u32 own = row + lane() / 8 * 32;
    for (int i = 0; i < 4; ++i) {
      ptx::cp_async_once(to + 512 * i, codes[i / 2] + uint64_t{own + i % 2} * params.strides[i / 2],
                         own < end_row);
    }
    ptx::cp_async_once(to + offsetof(UnitStage, scales),
                       scales + 8ull * (row / 128 * p.k + row % 32 * 2), end_row, lane() < 16);
    row = ((row | 96) + Tile::row(1, 0, 0)) & ~96;  // A carry out of 32 rows goes on to 128.
    --units_left;
  }

  __device__ void request() {
    if (units_left) {
      load_unit();
    } else if (k < p.k) {
      const u32 step = params.parts * kStepK;
      k += step, codes[0] += step / 2, codes[1] += step / 2, scales += step * 8;
      if (!Tile::Order::kOneRound && k >= p.k) index += params.teams, aim();
      if (k < p.k) load_tokens();
    }
    ptx::cp_async_commit();
  }

  // Waits for the older request, calls read(), and then makes the next.
  template <class Read>
  __device__ void take(Read read) {
    ptx::cp_async_wait<1>();
    __syncwarp();
    read();
    __syncwarp();
    request();
  }
};

}  // namespace nvfp4::portable
