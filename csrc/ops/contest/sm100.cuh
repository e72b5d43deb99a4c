// The contest's instances of the Blackwell kernel. "+4" is a longer lead for the gate.
#pragma once

#include "kernels/sm100/configs.cuh"
#include "ops/contest/operation.cuh"
#include "ops/contest/sm100_table.h"

namespace nvfp4 {

inline Configs<Problem> own_configs() {
  return {
      sm100::config<Contest, 256, 64, 0>("256x64"),
      sm100::config<Contest, 256, 128, 3>("256x128"),
      sm100::config<Contest, 192, 128, 3>("192x128"),
      sm100::config<Contest, 256, 64, 4>("256x64+4"),
      sm100::config<Contest, 256, 128, 5>("256x128+5"),
  };
}

}  // namespace nvfp4
