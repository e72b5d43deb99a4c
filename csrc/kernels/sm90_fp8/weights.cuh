// A lane's two rows of weights, from a stage in shared memory to the fragments of eight wgmmas.
//
// It has four blocks of 16 codes from each row: two in either half of the stage. See sm90/ring.cuh
// for which codes those are, and sm90::PanelShare for which rows.
#pragma once

#include "core/tokens_fp8.cuh"
#include "kernels/sm90/ring.cuh"

namespace nvfp4::sm90_fp8 {

using namespace sm90;

struct RoundedStage {
  uint4 fragments[2][4];  // By half.
  float divisors[2];      // By row. They undo the power of two that the fragments carry.

  template <class Stage>
  __device__ RoundedStage(const Stage& stage, RowOffsets at) {
    uint4 codes[2][2];  // By row and half, as are the scales.
    __half2 scales[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = i / 2, half = i % 2;
      const int matrix = Stage::kMatrices == 2 ? row : 0, next = row - matrix;
      const uint32_t offset = (at.scales ^ scale_word_offset(next)) + half * kStageScaleBytes / 2;
      scales[row][half] =
          ToFloat16::scales(ptx::ld_shared_u16(shared_address(stage.scales[matrix]) + offset));
      codes[row][half] =
          ptx::ld_shared_v4(shared_address(stage.codes[matrix]) + at.codes_of(half, next));
    }

    const uint32_t bits = ToFp8::multipliers(largest(scales));
    const __half2 multipliers = reinterpret_cast<const __half2&>(bits);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = i / 2, half = i % 2;
      divisors[row] = ToFp8::divisor(bits, row);
      const __half2 pair = __hmul2(scales[row][half], both_halves(multipliers, row));
      const uint4 own = codes[row][half];
      const uint32_t words[] = {own.x, own.y, own.z, own.w};
      const ToFp8::Table tables[] = {ToFp8::table(both_halves(pair, 0)),
                                     ToFp8::table(both_halves(pair, 1))};
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const uint2 eight = ToFp8::word(words[word], tables[word / 2]);
        uint4& to = fragments[half][word];
        (row ? to.y : to.x) = eight.x, (row ? to.w : to.z) = eight.y;
      }
    }
  }

 private:
  __device__ static __half2 both_halves(__half2 pair, int which) {
    return which ? __high2half2(pair) : __low2half2(pair);
  }

  // Of each row's 16 scales, which a quad of lanes holds.
  __device__ static __half2 largest(const __half2 (&scales)[2][2]) {
    const __half2 upper = __hmax2(scales[0][0], scales[0][1]);
    const __half2 lower = __hmax2(scales[1][0], scales[1][1]);
    __half2 both = __hmax2(__lows2half2(upper, lower), __highs2half2(upper, lower));
    both = __hmax2(both, __shfl_xor_sync(~0u, both, 1));
    return __hmax2(both, __shfl_xor_sync(~0u, both, 2));
  }
};

}  // namespace nvfp4::sm90_fp8
