// What the kernels' pipelines share. A stage is 256 of K, loaded as one; a step is 64 of K.
#pragma once

#include <cstdint>

#include "core/format.h"

namespace nvfp4 {

inline constexpr int kStageK = 256;
inline constexpr int kStepsPerStage = kStageK / kScaleBlockK;
inline constexpr int kStageRowBytes = kStageK / 2;  // One row of TMA's widest swizzle.
inline constexpr int kStageScaleBytes = kStepsPerStage * kScaleBlockBytes;

// The most dynamic shared memory that a CTA may ask for, on Hopper and Blackwell alike.
inline constexpr int kSharedCapacityBytes = 227 * 1024;

inline constexpr int kPairCtas = 2;

// A role's place in a ring of buffers. A reader waits on `phase`. A writer waits on `phase ^ 1`,
// which passes at once on the first lap.
template <int kStages>
struct RingCursor {
  int stage = 0;
  uint32_t phase = 0;

  __device__ void advance() {
    if (++stage == kStages) {
      stage = 0;
      phase ^= 1;
    }
  }
};

}  // namespace nvfp4
