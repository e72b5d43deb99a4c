// The arithmetic of a 16-bit mma.sync, to the bit, as MMA-Sim models it (arXiv 2511.10909).
//
// A run of exact products and the accumulator are aligned to the largest exponent among them, cut
// to a fixed number of fraction bits, added, and cut to FP32.
#pragma once

#include "isa/numbers.h"

namespace emu {

struct WarpMma {
  static constexpr int kM = 16, kN = 8, kMostK = 16;

  // d += a * b, over the first `k` columns of a, as a GPU of architecture `arch` does it.
  void multiply(const Format& format, int k, int arch);

  u16 a[kM][kMostK], b[kMostK][kN];
  float d[kM][kN];
};

}  // namespace emu
