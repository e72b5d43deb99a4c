// A consumer thread's share of a panel, and how it meets the tokens.
//
// Steps 0 and 2 make one half of a stage, and steps 1 and 3 the other. Of each half, lane c of a
// quad takes codes 32c to 32c + 31 of its two rows: 16 bytes and two scales.
#pragma once

#include "kernels/sm90_few/tile.cuh"
#include "ptx/wgmma_narrow.cuh"

namespace nvfp4::sm90_few {

// Emits nothing. It keeps the compiler from working `x` out again inside a loop.
__device__ inline u32 pinned(u32 x) {
  asm volatile("" : "+r"(x));
  return x;
}

template <class Tile>
class Share {
 public:
  __device__ Share(const Cta<Tile>& cta, const Seat<Tile>& seat) : cta_(cta) {
    const u32 column = Tile::own_column(), lane = threadIdx.x % 4, panel = cta.panel(0, seat.panel);
    const u32 row = seat.strip * Tile::kStripColumns + column;
    codes_ = pinned(panel + row * kStageRowBytes + ((lane / 2 * 4 + lane % 2) ^ row % 8) * 16);
    scales_ = pinned(panel + offsetof(PanelStage, scales) + lane / 2 * 2 * kStepScaleBytes +
                     scale_word_offset(32 * seat.strip + column) + lane % 2 * 2);
  }

  struct Half {
    uint4 codes[2];  // By row.
    u32 scales[2];
  };

  // Calls visit(half, own) for each half of a stage.
  template <class Visit>
  __device__ void for_each_half(u32 slot, Visit visit) const {
    const Half first = load(slot, 0), second = Tile::kLoadsAhead ? load(slot, 1) : Half{};
    visit(0, first);
    visit(1, Tile::kLoadsAhead ? second : load(slot, 1));
  }

  // Starts adding a half's products to `sums`. decode(codes, row, second) turns a word of the first
  // or second block into 16-bit values.
  template <int kSums, class Decode>
  __device__ void multiply(float (&sums)[kSums], u32 slot, int half, const Half& own,
                           Decode decode) const {
    using Element = typename Tile::Op::Tokens::Decode::Element;
    constexpr int kWords = Tile::kRoomy ? 2 : 1;  // Of each row, in one group of wgmmas.
    const uint64_t tokens = ptx::wgmma_descriptor(shared_address(cta_.tokens(slot)));
#pragma unroll
    for (int first = 0; first < 4; first += kWords) {
      uint4 fragments[2 * kWords];
      for (int i = 0; i < kWords; ++i) {
        const uint4 v = decode((&own.codes[0].x)[first + i], 0, (first + i) / 2);
        const uint4 w = decode((&own.codes[1].x)[first + i], 1, (first + i) / 2);
        fragments[2 * i] = {v.x, w.x, v.y, w.y}, fragments[2 * i + 1] = {v.z, w.z, v.w, w.w};
      }
      ptx::wgmma_fence();
      for (int i = 0; i < 2 * kWords; ++i) {
        const int j = 2 * first + i, at = (half + j / 4 * 2) * Tile::kTokenStepBytes + j % 4 * 32;
        ptx::wgmma<Element>(sums, fragments[i], tokens + at / 16);
      }
      ptx::wgmma_commit_group();
      ptx::wgmma_wait_group<1>();
    }
  }

 private:
  static constexpr int kStepScaleBytes = 16 * Tile::kStripColumns;

  // The second row is up's, or with no gate the next, which has the next swizzle.
  __device__ Half load(u32 slot, int half) const {
    constexpr int kCodesOn = Tile::kGated ? sizeof PanelStage::codes / 2 : kStageRowBytes;
    constexpr int kScalesOn = Tile::kGated ? sizeof PanelStage::scales / 2 : scale_word_offset(1);
    const u32 offset = slot * cta_.layout.slot_bytes;
    Half own;
    for (int row : {0, 1}) {
      const int vector = 2 * half ^ (Tile::kGated ? 0 : row);
      own.codes[row] = ptx::ld_shared_v4((codes_ ^ vector * 16) + offset + row * kCodesOn);
      own.scales[row] =
          ptx::ld_shared_u16(scales_ + offset + half * kStepScaleBytes + row * kScalesOn);
    }
    return own;
  }

  const Cta<Tile>& cta_;
  u32 codes_, scales_;  // Of the first row, in the first slot.
};

}  // namespace nvfp4::sm90_few
