// NVFP4 to fp16, exactly, in registers.
//
// A dot product does not care in which order K is visited, as long as both operands agree. So the
// order is whatever makes the loads widest, and weights and activations share this one reader.
// A quad of lanes shares a row. Of a stage's 256 codes lane c takes codes 64c to 64c + 63, which
// are 32 adjacent bytes and one word of scales. Step j of the stage is every lane's block j of 16.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "core/pipeline.cuh"
#include "ptx/math.cuh"
#include "ptx/memory.cuh"

namespace nvfp4::sm90 {

inline constexpr int kStepK = 64;

// Decoded values are 2^-14 times the true ones, so a sum of products is short by this factor.
inline constexpr float kSumScale = 0x1p28f;

// Beside a running wgmma, the logic pipe and the multiply pipe each issue once in four cycles.
// Shifting left by factors that the compiler cannot see gives each pipe seven of the 14 below.
static __constant__ uint32_t times_2 = 2, times_256 = 256;

// Decodes the 8 codes of a word in 14 instructions. Register i holds codes i and i + 4.
//
// With its sign at bit 15 and its other bits at 11 to 9, a code is an fp16 of 2^-14 times its
// value, subnormals included. Multiplying by a scale rounds nothing: the product has at most 6
// significant bits, and is a multiple of 2^-14 * 0.5 * 2^-9, which is fp16's smallest step.
__device__ inline uint4 decode_word(uint32_t codes, __half2 scale) {
  const auto finish = [scale](uint32_t bits) {
    bits &= 0x8E008E00;
    const __half2 product = __hmul2(reinterpret_cast<const __half2&>(bits), scale);
    return reinterpret_cast<const uint32_t&>(product);
  };
  // Each byte of `low` and `high` becomes the top byte of an fp16, but for bits that the mask
  // drops. A low nibble's sign rides a carry up to bit 7; a high nibble's is there already.
  const uint32_t low = (codes & 0x0F0F0F0F) * times_2 + 0x70707070;
  const uint32_t high = ptx::lop3_select(0x80808080, codes, codes >> 3);
  return {finish(low * times_256), finish(high * times_256), finish(low), finish(high)};
}

// One lane's share of one row, as it moves through a stage.
class RowReader {
 public:
  RowReader() = default;

  // `row` counts from the start of the tile, and `first_row` is the tile's place in its matrix.
  __device__ RowReader(int row, int first_row) {
    const int quad_lane = threadIdx.x % 4;
    codes_offset_ = row * kStageRowBytes + (2 * quad_lane ^ row % 8) * 16;
    const int scale_row = first_row % kScaleBlockRows + row;
    scales_offset_ = scale_row / kScaleBlockRows * kStageScaleBytes + quad_lane * kScaleBlockBytes +
                     scale_word_offset(scale_row);
  }

  // Loads what `step` needs and earlier steps have not. Even steps load for two.
  __device__ void load(int step, uint32_t codes, uint32_t scales) {
    if (step == 0) scales_ = ptx::ld_shared_b32(scales + scales_offset_);
    if (step % 2 == 0) codes_ = ptx::ld_shared_v4(codes + (codes_offset_ ^ step / 2 * 16));
  }

  // The first or second 8 codes of this lane's block in `step`, as four pairs of fp16.
  __device__ uint4 decode(int step, int word) const {
    const __half2 scales = __nv_cvt_fp8x2_to_halfraw2(scales_ >> step / 2 * 16, __NV_E4M3);
    if (step % 2 == 0) return decode_word(word ? codes_.y : codes_.x, __low2half2(scales));
    return decode_word(word ? codes_.w : codes_.z, __high2half2(scales));
  }

 private:
  uint32_t codes_offset_, scales_offset_;
  uint4 codes_;
  uint32_t scales_;
};

}  // namespace nvfp4::sm90
