// A lane's two rows of weights, from a stage in shared memory to the fragments of eight wgmmas.
//
// It has four blocks of 16 codes from each row: two in either half of the stage. See sm90/ring.cuh
// for which codes those are, and sm90::PanelShare for which rows.
#pragma once

#include "core/tokens_fp8.cuh"
#include "kernels/sm90/ring.cuh"

namespace nvfp4::sm90_fp8 {

using namespace sm90;

// The table of every scale. Reading one takes three instructions, where making it takes eight.
// A scale has four significant bits, so the eight bits below an fp16's sign say which it is.
struct Tables {
  static constexpr int kCount = 256;
  ToFp8::Table all[kCount];

  __device__ void make(uint32_t i) {
    all[i] = ToFp8::table(__half2half2(__ushort_as_half(i << 7)));
  }

  __device__ ToFp8::Table of(__half2 scales, int which) const {
    return all[reinterpret_cast<const uint32_t&>(scales) >> (16 * which + 7) & (kCount - 1)];
  }
};

// A stage's scales, each times the power of two that its row is rounded under.
struct StageScales {
  __half2 pairs[2][2];  // By row and half.
  uint32_t multipliers;

  StageScales() = default;

  template <class Stage>
  __device__ StageScales(const Stage& stage, RowOffsets at) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = i / 2, half = i % 2;
      const int matrix = Stage::kMatrices == 2 ? row : 0, next = row - matrix;
      const uint32_t offset = (at.scales ^ scale_word_offset(next)) + half * kStageScaleBytes / 2;
      pairs[row][half] =
          ToFloat16::scales(ptx::ld_shared_u16(shared_address(stage.scales[matrix]) + offset));
    }
    multipliers = ToFp8::multipliers(largest());
    const __half2 both = reinterpret_cast<const __half2&>(multipliers);
    for (__half2& pair : pairs[0]) pair = __hmul2(pair, __low2half2(both));
    for (__half2& pair : pairs[1]) pair = __hmul2(pair, __high2half2(both));
  }

 private:
  // Of each row's 16 scales, which a quad of lanes holds.
  __device__ __half2 largest() const {
    const __half2 upper = __hmax2(pairs[0][0], pairs[0][1]);
    const __half2 lower = __hmax2(pairs[1][0], pairs[1][1]);
    __half2 both = __hmax2(__lows2half2(upper, lower), __highs2half2(upper, lower));
    both = __hmax2(both, __shfl_xor_sync(~0u, both, 1));
    return __hmax2(both, __shfl_xor_sync(~0u, both, 2));
  }
};

// Half a stage's codes, and the tables of their blocks.
class HalfStage {
 public:
  template <class Stage>
  __device__ void load(const Stage& stage, RowOffsets at, int half, const StageScales& scales,
                       const Tables& tables) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int matrix = Stage::kMatrices == 2 ? row : 0, next = row - matrix;
      codes_[row] =
          ptx::ld_shared_v4(shared_address(stage.codes[matrix]) + at.codes_of(half, next));
      for (int block : {0, 1}) tables_[row][block] = tables.of(scales.pairs[row][half], block);
    }
  }

  // For one of the half's four wgmmas.
  __device__ uint4 fragment(int word) const {
    const auto rounded = [&](int row) {
      const uint32_t words[] = {codes_[row].x, codes_[row].y, codes_[row].z, codes_[row].w};
      return ToFp8::word(words[word], tables_[row][word / 2]);
    };
    const uint2 upper = rounded(0), lower = rounded(1);
    return {upper.x, lower.x, upper.y, lower.y};
  }

 private:
  uint4 codes_[2];
  ToFp8::Table tables_[2][2];  // By row and block.
};

}  // namespace nvfp4::sm90_fp8
