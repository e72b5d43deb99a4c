// Where the scales of routed NVFP4 tokens lie.
//
// FP4 tensor cores get scales in whole blocks. So for them, each run's start a block of their own,
// although its codes follow those of the run before with no gap.
#pragma once

#include "core/format.h"
#include "orders/routed.h"

namespace nvfp4 {

// MMAs take a run's tokens so many at a time, which is one TMEM column of their scales.
inline constexpr int kRunStepRows = 32;

__host__ __device__ constexpr int padded_run_rows(int rows) {
  return ceil_div(rows, kRunStepRows) * kRunStepRows;
}

// The rows of scales from one run to the next, for runs of up to `height` rows.
constexpr int run_scale_pitch(int height) {
  return ceil_div(height, kScaleBlockRows) * kScaleBlockRows;
}

}  // namespace nvfp4
