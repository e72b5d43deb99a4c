// A warp's loads. Lane i fetches, and later decodes, quarter i % 4 of a step of row i / 4.
#pragma once

#include "core/decode.cuh"
#include "portable/tile.cuh"
#include "ptx/mma.cuh"

namespace nvfp4::portable {

__device__ inline int lane() { return threadIdx.x % 32; }

__device__ inline const char* row_of(const Operand& x, int batch, uint32_t row) {
  return static_cast<const char*>(x.data) + batch * x.batch_stride_bytes + row * x.row_stride_bytes;
}

__device__ inline const char* scales_of(const Operand& x, int batch, uint32_t row, uint32_t k) {
  return static_cast<const char*>(x.scales) + batch * x.scales_batch_stride_bytes +
         uint64_t{row / kScaleBlockRows} * (k / kScaleBlockK) * kScaleBlockBytes +
         scale_word_offset(row % kScaleBlockRows);
}

// K may end half way through a step. Lanes past its end repeat the last codes, with scales of zero.
struct Step {
  uint32_t k, byte;
  bool real;
};

template <>
struct Tokens<Nvfp4> {
  struct Stage {
    uint4 codes[32];
    uint32_t scales[32];
  };
  const char *codes, *scales;

  __device__ void aim(const Problem& p, int batch, int row) {
    codes = row_of(p.a, batch, row);
    scales = scales_of(p.a, batch, row, p.k) + lane() / 2 % 2 * kScaleBlockBytes;
  }

  __device__ void load(Stage& to, Step step, bool real) const {
    ptx::cp_async(to.codes[lane()], codes + step.byte, real);
    ptx::cp_async(to.scales[lane()], scales + step.k * uint64_t{8}, real && step.real);
  }

  __device__ static void read(const Stage& from, uint4 (&x)[4]) {
    const uint4 codes = from.codes[lane()];
    const auto scales = ToFloat16::scales(from.scales[lane()] >> lane() % 2 * 16);
    for (int i = 0; i < 4; ++i) x[i] = ToFloat16::word((&codes.x)[i], scales, i / 2);
  }
};

// Runs a ring's length ahead of the multiplication, from one piece into the next.
template <class Tile>
struct Feed {
  const typename Tile::Params& params;
  int index, pieces, part;
  uint32_t k;
  int rows, units;
  const char *codes[2], *scales;
  uint32_t weight_rows[kUnits][2];
  typename Tile::Feed tokens[Tile::kGroups];

  // Rows past N repeat the last. Their sums are never stored.
  __device__ void aim() {
    const Problem& p = params.p;
    k = part * kStepK, units = 0;
    if (index >= pieces) return;
    const Piece piece = Tile::piece(params, index);
    const int batch = piece.batch + piece.expert, side = lane() / 4 % 2;
    const auto row = [&](int u, int side, int i) {
      return octet_row(Tile::octet(piece.first_unit + u, side), i);
    };
    rows = piece.rows, units = piece.units;
    for (int i = 0; i < 2 * kUnits; ++i) {
      weight_rows[i / 2][i % 2] = min(row(i / 2, i % 2, lane() / 4), p.n - 1);
    }
    codes[0] = row_of(p.b1, batch, 0), codes[1] = row_of(p.b2, batch, 0);
    scales = scales_of(side ? p.b2 : p.b1, batch, row(lane() / 8, side, lane() % 2 * 4), p.k) +
             lane() / 2 % 2 * kScaleBlockBytes;
    for (int g = 0; g < Tile::kGroups; ++g) {
      const int row = piece.first_row + min(8 * g + lane() / 4, rows - 1);
      tokens[g].aim(p, piece.batch, params.rows.source(row));
    }
  }

  __device__ Step step() const {
    const uint32_t byte = k / 2 + lane() % 4 * 16, last = params.p.k / 2u - 16;
    return {k, min(byte, last), byte <= last};
  }

  // Each unit is a group of copies. The first brings the scales and the tokens too.
  __device__ void load(typename Tile::Stage& to, int u, Step step) {
    for (int side = 0; side < 2; ++side) {
      const uint32_t stride = (side ? params.p.b2 : params.p.b1).row_stride_bytes;
      const char* from = ptx::mad_wide(weight_rows[u][side], stride, codes[side] + step.byte);
      ptx::cp_async_if(u < units, to.codes[u][side][lane()], from);
    }
    if (u == 0 && units) {
      ptx::cp_async(to.scales[lane()], scales + k * uint64_t{8}, step.real && lane() / 8 < units);
      for (int g = 0; g < Tile::kGroups; ++g) {
        tokens[g].load(to.tokens[g], step, 8 * g + lane() / 4 < rows);
      }
    }
    ptx::cp_async_commit();
    if (u == kUnits - 1 && (k += params.split.parts.value * kStepK) >= params.p.k && units) {
      index += gridDim.x * params.split.teams;
      aim();
    }
  }
};

}  // namespace nvfp4::portable
