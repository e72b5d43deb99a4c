// The end of a tile with no gate: the two products' sums are neighbouring columns of c.
#pragma once

#include "kernels/sm100/output.cuh"

namespace nvfp4::sm100 {

struct LinearOutput {
  template <class Tile, class Epilogue>
  __device__ static void finish(const WarpOutput<Tile>& out, const Epilogue& epilogue) {
    static_assert(Tile::kLead == 0, "there is nothing to do early");
    const float rows[] = {epilogue.row(out.row(0)), epilogue.row(out.row(1))};

#pragma unroll 1
    for (int product = 0; product < 2; ++product) {
      const uint32_t first_column = out.place.column + product * Tile::kUpOffset;
      // What the first product's columns need is read before its sums exist.
      typename Epilogue::Column columns[Tile::kStrips / 2][16];
#pragma unroll
      for (int i = 0; i < Tile::kStrips / 2 * 16; ++i) {
        const uint32_t column = first_column + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
        columns[i / 16][i % 16] = epilogue.column(min(column, out.p.n - 1));
      }
      product == 0 ? out.wait_for(out.shared.gate_done) : wait_for_stores();

      Strip sums[Tile::kStrips];
      out.load(sums, product == 0 ? Tile::kGateColumn : Tile::kUpColumn);
#pragma unroll
      for (int s = 0; s < Tile::kStrips; ++s) {
        if (!out.has(s)) continue;
        const auto output = [&](int i) {
          return epilogue.finish(sums[s][i], rows[s % 2], columns[s / 2][i]);
        };
        out.store(s, first_column, [&](int i) { return epilogue.pack(output(i), output(i + 1)); });
      }
    }
  }
};

}  // namespace nvfp4::sm100
