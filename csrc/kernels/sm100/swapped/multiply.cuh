// What the multiplier issues for a swapped tile.
#pragma once

#include "kernels/sm100/multiply.cuh"
#include "kernels/sm100/swapped/tile.cuh"

namespace nvfp4::sm100 {

struct RunSetting {
  int padded_rows;
};

__device__ inline RunSetting mma_setting(RunPlace place) { return {int(place.padded_rows())}; }

// Where stages share a set of scale columns, this waits for the last one that used it. The MMAs of
// the stage between keep the tensor core busy meanwhile.
template <class Tile>
__device__ void wait_for_scale_set(typename Tile::Shared& shared, RingCursor<Tile::kStages> at) {
  if (Tile::kScaleSets == Tile::kStages) return;
  const bool wraps = at.stage < Tile::kScaleSets;
  wait(shared.stage_free[at.stage - Tile::kScaleSets + wraps * Tile::kStages], at.phase ^ wraps);
  ptx::tcgen05_fence_after_thread_sync();
}

template <class Tile, class Products>
__device__ void multiply_stage(typename Tile::Shared& shared, RingCursor<Tile::kStages> at,
                               uint32_t tmem, RunSetting run, bool accumulate) {
  using ptx::MatrixDescriptor;
  const auto& stage = shared.stages[at.stage];
  const uint32_t set = tmem + Tile::kScalesColumn + at.stage % Tile::kScaleSets * Tile::kSetColumns;
  wait_for_scale_set<Tile>(shared, at);

#pragma unroll
  for (int step = 0; step < kStepsPerStage; ++step) {
    const auto codes = [&](const uint8_t* rows) {
      return MatrixDescriptor::swizzled_rows(shared_address(rows))
          .at(step * (kStageRowBytes / kStepsPerStage));
    };
    // Interleaved scales lie by groups of 8 lines and then by steps, not the other way round.
    const auto copy_scales = [&](uint32_t to, const uint8_t* from, bool by_groups) {
      const auto lines = MatrixDescriptor::plain_rows(shared_address(from), by_groups ? 512 : 128);
      ptx::tcgen05_cp_32x128b(to, lines.at(step * (by_groups ? 128 : 512)));
    };
    const uint32_t token_scales = set + step * Tile::kStepScaleColumns;
#pragma unroll
    for (int block = 0; block < Tile::kTokenBlocks; ++block) {
      if (block > 0 && block * kScaleBlockRows >= run.padded_rows) break;
      copy_scales(token_scales + block * kScaleBlockColumns, stage.token_scales[block], false);
    }
#pragma unroll
    for (int i = 0; i < Tile::kProducts; ++i) {
      const uint32_t weight_scales = token_scales + (Tile::kTokenBlocks + i) * kScaleBlockColumns;
      copy_scales(weight_scales, stage.weight_scales[i], Tile::kInterleaves);
#pragma unroll
      for (int start = 0; start < Tile::kMostRows; start += kMostMmaColumns) {
        const int columns = min(run.padded_rows - start, kMostMmaColumns);
        if (start > 0 && columns <= 0) break;
        ptx::tcgen05_mma<ptx::Collector::kNone>(
            tmem + i * Tile::kMostRows + start, codes(stage.weights[i]),
            codes(stage.tokens + start / kPairCtas * kStageRowBytes),
            ptx::nvfp4_instruction_descriptor(kMmaRows, columns), weight_scales,
            token_scales + start / kRowsPerScaleColumn, accumulate || step > 0);
      }
    }
  }
}

}  // namespace nvfp4::sm100
