// sm_120's block-scaled mma.sync on FP4. PTX ISA, "Block Scaling for mma.sync" and "Matrix
// Fragments for mma.m16n8k64". Its sums are those of tcgen05.mma.
//
// Lane 4g + q holds word q of each half of A's rows g and g + 8, and of B's column g.
#include "isa/decoder.h"
#include "isa/mma_math.h"

namespace emu {
namespace {

struct ScaleFormat {
  int count;  // For each row.
  bool is_ue8m0;
};

// One operand's scales: a register, and the selector {byte-id, thread-id}.
class ScaleOperand {
 public:
  // Of each quad, `lanes` neighbours contribute: one for each of the quad's rows.
  ScaleOperand(Warp& warp, const Operand* op, int lanes, ScaleFormat format)
      : warp_(warp),
        data_(part(op[0], 0)),
        format_(format),
        first_byte_(uniform_value(warp, kAllLanes, op[1].parts[0])),
        first_lane_(uniform_value(warp, kAllLanes, op[1].parts[1]) * lanes) {
    if (first_byte_ >= 4 || first_byte_ % format.count || first_lane_ >= 4) {
      fault("descriptor", "the scale selector {", first_byte_, ", ", first_lane_ / lanes,
            "} is undefined for this operand with ", format.count, " scales a row");
    }
  }

  void read(int row, Scales& to, int place) const {
    const u32 bytes = warp_.threads[row % 8 * 4 + first_lane_ + row / 8].get(data_);
    for (int group = 0; group < kGroups; ++group) {
      const int byte = first_byte_ + group * format_.count / kGroups;
      to.set(group, place, field(bytes, 8 * byte, 8), format_.is_ue8m0);
    }
  }

 private:
  Warp& warp_;
  const Operand& data_;
  ScaleFormat format_;
  u64 first_byte_, first_lane_;
};

void read_codes(Warp& warp, int row, const Operand& fragment, Codes& to, int place) {
  const int half = fragment.parts.size() / 2;
  u32 words[8];
  for (int i = 0; i < 8; ++i) {
    words[i] = warp.threads[row % 8 * 4 + i % 4].get(fragment.parts[i / 4 * half + row / 8]);
  }
  to.set_row(place, reinterpret_cast<const u8*>(words), /*negate=*/false);
}

}  // namespace

Handler decode_scaled_warp_mma(Decoder& d) {
  if (d.choose({"kind::mxf4", "kind::mxf4nvf4"}) < 0 || !d.take("m16n8k64")) {
    d.refuse("of the block-scaled forms, only mxf4 and mxf4nvf4 are implemented");
  }
  const int count = 2 << d.choose({"scale_vec::2X", "scale_vec::4X"}, 0);
  const ScaleFormat format{count, d.choose({"ue4m3", "ue8m0"}) == 1};
  d.take("row"), d.take("col"), d.take("e2m1"), d.take("e2m1"), d.type();
  d.literals_as(d.type());
  return whole_warp([=, op = d.operands](Warp& warp, Lanes lanes) {
    if (lanes != kAllLanes) fault("divergence", "only lanes ", Hex{lanes}, " run an mma.sync");
    const ScaleOperand sfa(warp, op + 4, 2, format), sfb(warp, op + 6, 1, format);
    Codes a, b;
    Scales a_scales, b_scales;
    for (int j = 0; j < 8; ++j) read_codes(warp, j, op[2], b, j), sfb.read(j, b_scales, j);
    u32 sums[16][8];
    for (int i = 0; i < 16; ++i) {
      for (int j = 0; j < 8; ++j) {
        sums[i][j] = warp.threads[i % 8 * 4 + j / 2].get(op[3].parts[i / 8 * 2 + j % 2]);
      }
      read_codes(warp, i, op[1], a, 0), sfa.read(i, a_scales, 0);
      multiply_row(a, a_scales, b, b_scales, 0, 8, /*accumulate=*/true, sums[i]);
    }
    for (Thread& t : warp.threads) {
      for (int i = 0; i < 4; ++i) {
        t.set(op[0].parts[i], sums[t.lane / 4 + i / 2 * 8][t.lane % 4 * 2 + i % 2]);
      }
    }
  });
}

}  // namespace emu
