// NVFP4 to fp16, exactly, in registers.
//
// A dot product does not care in which order K is visited, as long as both operands agree. So the
// order is whatever makes the loads widest, and weights and activations share this one reader.
// A quad of lanes shares a row. Of a stage's 256 codes lane c takes codes 64c to 64c + 63, which
// are 32 adjacent bytes and one word of scales. Step j of the stage is every lane's block j of 16.
#pragma once

#include "core/decode.cuh"
#include "core/pipeline.cuh"
#include "ptx/memory.cuh"

namespace nvfp4::sm90 {

inline constexpr int kStepK = 64;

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
    if (step % 2 == 0) return ToFloat16::word(word ? codes_.y : codes_.x, scales, false);
    return ToFloat16::word(word ? codes_.w : codes_.z, scales, true);
  }

 private:
  uint32_t codes_offset_, scales_offset_;
  uint4 codes_;
  uint32_t scales_;
};

}  // namespace nvfp4::sm90
