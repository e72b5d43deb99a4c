// mma.sync and movmatrix, which work on matrices spread over the registers of a warp.
//
// A register holds two neighbours in an 8x8 block: lane 4r + c has columns 2c and 2c + 1 of row r.
#include "isa/decoder.h"
#include "isa/warp_mma_math.h"

namespace emu {
namespace {

Handler multiply_fragments(Decoder& d) {
  const int k = 8 << (d.choose({"m16n8k8", "m16n8k16"}) & 3);
  const Type result = d.type(), a = d.type(), b = d.type(), addend = d.type();
  if (k > WarpMma::kMostK || !d.take("row") || !d.take("col") || result.format != &kF32 ||
      addend.format != &kF32 || a.bits != 16 || a.format != b.format) {
    d.refuse("only m16n8k8 and m16n8k16, on f16 or bf16 with f32 sums, are implemented");
  }
  d.literals_as(addend);
  return whole_warp([=, op = d.operands](Warp& warp, Lanes lanes) {
    if (lanes != kAllLanes) fault("divergence", "only lanes ", Hex{lanes}, " run an mma.sync");
    WarpMma mma;
    for (Thread& t : warp.threads) {
      const int row = t.lane / 4, column = t.lane % 4 * 2;
      for (int i = 0; i < k / 4; ++i) {
        const u32 pair = t.get(op[1].parts[i]);
        std::memcpy(&mma.a[row + i % 2 * 8][column + i / 2 * 8], &pair, sizeof pair);
      }
      for (int i = 0; i < k / 8; ++i) {
        const u32 pair = t.get(part(op[2], i));
        mma.b[column + 8 * i][row] = pair, mma.b[column + 8 * i + 1][row] = pair >> 16;
      }
      for (int i = 0; i < 4; ++i) {
        mma.d[row + i / 2 * 8][column + i % 2] = bit_cast<float>(u32(t.get(op[3].parts[i])));
      }
    }
    mma.multiply(*a.format, k, warp.cta->cluster->launch.options.gpu.arch);
    for (Thread& t : warp.threads) {
      for (int i = 0; i < 4; ++i) {
        t.set(op[0].parts[i], bit_cast<u32>(mma.d[t.lane / 4 + i / 2 * 8][t.lane % 4 * 2 + i % 2]));
      }
    }
  });
}

Handler transpose_fragment(Decoder& d) {
  d.take("m8n8"), d.take("trans"), d.type();
  return whole_warp([op = d.operands](Warp& warp, Lanes lanes) {
    u32 pairs[kWarpSize] = {};
    warp.for_each(lanes, [&](Thread& t) { pairs[t.lane] = t.get(op[1]); });
    const auto at = [&](int row, int column) {
      return field(pairs[4 * row + column / 2], column % 2 * 16, 16);
    };
    warp.for_each(lanes, [&](Thread& t) {
      t.set(op[0], at(t.lane % 4 * 2, t.lane / 4) | at(t.lane % 4 * 2 + 1, t.lane / 4) << 16);
    });
  });
}

}  // namespace

Handler decode_warp_mma(Decoder& d) {
  if (!d.is("mma") && !d.is("movmatrix")) return {};
  d.take("sync"), d.take("aligned");
  if (d.take("block_scale")) return decode_scaled_warp_mma(d);
  return d.is("mma") ? multiply_fragments(d) : transpose_fragment(d);
}

}  // namespace emu
