// The end of a tile whose gated outputs leave as NVFP4.
#pragma once

#include "epilogues/encoded.cuh"
#include "kernels/sm100/output_gated.cuh"

namespace nvfp4::sm100 {

// A staged strip holds 32 groups, so each lane encodes one. A quad then stores a whole sector.
template <class Tile>
struct EncodingWarp : WarpOutput<Tile> {
  const typename Tile::Op::Epilogue& epilogue;

  __device__ uint32_t own_row(int strip) const {
    return this->rows[strip % 2] + threadIdx.x % 32 / 4;
  }
  __device__ uint32_t own_column(int strip) const {
    return this->place.column + strip / 2 * kStripColumns + threadIdx.x % 4 * kGroupK;
  }

  template <class Pair>
  __device__ void store(int strip, uint32_t /*first_column*/, Pair pair) const {
    const uint32_t line = threadIdx.x % 32 / 4, start = this->stage(strip, pair) + line * 128;
    __syncwarp();
    const auto half = [&](int i) {
      return ptx::ld_shared_v4(start + ((threadIdx.x % 4 * 2 + i) ^ line) * 16);
    };
    const uint32_t row = own_row(strip);
    if (row < this->p.m) epilogue.store_group(half(0), half(1), row, row, own_column(strip));
    __syncwarp();
  }
};

struct EncodedOutput {
  template <class Tile, class Epilogue>
  __device__ static void finish(const WarpOutput<Tile>& out, const Epilogue& epilogue) {
    const EncodingWarp<Tile> warp{out, epilogue};
    const uint32_t m = out.p.m, padding = -m % kScaleBlockRows;
#pragma unroll
    for (int s = 0; s < Tile::kStrips; ++s) {
      if (warp.own_row(s) - m < padding) epilogue.clear_group(warp.own_row(s), warp.own_column(s));
    }
    GatedOutput::finish(warp, epilogue);
  }
};

template <class Tokens, class Gate, bool kDependent>
struct Parts<Operation<Tokens, Dense, Encoded<Gate>, kDependent>>
    : Parts<Operation<Tokens, Dense, Gate, kDependent>> {
  static_assert(Gate::kGated);
  using Output = EncodedOutput;
};

}  // namespace nvfp4::sm100
