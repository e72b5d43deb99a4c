// The end of a tile with a gate.
#pragma once

#include "kernels/sm100/output.cuh"

namespace nvfp4::sm100 {

// The gate of the first strips is taken while the up product finishes, and of the rest in turn.
struct GatedOutput {
  template <template <class> class Warp, class Tile, class Epilogue>
  __device__ static void finish(const Warp<Tile>& out, const Epilogue& epilogue) {
    const typename Epilogue::Row rows[] = {epilogue.row(out.row(0)), epilogue.row(out.row(1))};
    Strip gate[Tile::kStrips], up[Tile::kStrips];
    const auto take_gate = [&](int s) {
#pragma unroll
      for (int i = 0; i < 16; i += 2) {
        epilogue.early(gate[s][i], gate[s][i + 1], rows[s % 2], rows[s % 2]);
      }
    };

    out.wait_for(out.shared.gate_done);
    out.load(gate, Tile::kGateColumn);
    if (Tile::kLead > 0) {
#pragma unroll
      for (int s = 0; s < Tile::kEarlyStrips; ++s) {
        if (out.has(s)) take_gate(s);
      }
      out.wait_for(out.shared.up_done);
    }
    out.load(up, Tile::kUpColumn);
#pragma unroll
    for (int s = 0; s < Tile::kStrips; ++s) {
      if (!out.has(s)) continue;
      if (s >= Tile::kEarlyStrips) take_gate(s);
      const auto output = [&](int i) {
        return epilogue.combine(gate[s][i], up[s][i], rows[s % 2]);
      };
      out.store(s, out.place.column,
                [&](int i) { return epilogue.pack(output(i), output(i + 1)); });
    }
  }
};

}  // namespace nvfp4::sm100
