// The contest's instances of the Hopper kernel.
#pragma once

#include "kernels/sm90/configs.cuh"
#include "ops/contest/operation.cuh"
#include "ops/contest/sm90_table.h"

namespace nvfp4 {

inline Configs<Problem> own_configs() {
  using namespace sm90;
  return {
      config<Contest, 16, 128, kAlone>("16x128"),
      config<Contest, 32, 64, kAlone>("32x64"),
      config<Contest, 32, 128, kAlone>("32x128"),
      config<Contest, 64, 64, kShareA>("64x64"),
      config<Contest, 64, 128, kShareA>("64x128"),
      config<Contest, 96, 96, kShareA, false>("96x96"),
      config<Contest, 96, 128, kShareA>("96x128"),
      config<Contest, 112, 64, kShareA, false>("112x64"),
      config<Contest, 112, 96, kShareA>("112x96"),
      config<Contest, 112, 128, kShareA>("112x128"),
      config<Contest, 128, 64, kShareA>("128x64"),
      config<Contest, 128, 96, kShareA, false>("128x96"),
      config<Contest, 128, 128, kShareA, false>("128x128"),
      config<Contest, 144, 128, kShareA>("144x128"),
      config<Contest, 32, 64, kSplitK>("32x64/2"),
      config<Contest, 48, 64, kSplitK>("48x64/2"),
      config<Contest, 64, 64, kSplitK>("64x64/2"),
      config<Contest, 80, 64, kSplitK>("80x64/2"),
      config<Contest, 96, 64, kSplitK>("96x64/2"),
      config<Contest, 96, 96, kSplitK>("96x96/2"),
      config<Contest, 96, 128, kSplitK>("96x128/2"),
      config<Contest, 112, 64, kSplitK>("112x64/2"),
      config<Contest, 112, 96, kSplitK>("112x96/2"),
      config<Contest, 128, 64, kSplitK>("128x64/2"),
      config<Contest, 128, 96, kSplitK>("128x96/2"),
      config<Contest, 128, 128, kSplitK>("128x128/2"),
      config<Contest, 144, 64, kSplitK>("144x64/2"),
      config<Contest, 144, 128, kSplitK>("144x128/2"),
  };
}

}  // namespace nvfp4
