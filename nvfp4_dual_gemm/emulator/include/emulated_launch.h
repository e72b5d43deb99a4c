// Runs one of our Plans from an emulator_entry, as a launcher would.
#pragma once

#include "host/launch.h"

namespace emu {

// The workspace starts as NaN. The launch is a dependent one, so that touching a tensor before
// griddepcontrol.wait is a fault.
inline void launch(nvfp4::Plan plan) {
  void* workspace = nullptr;
  if (plan.workspace_bytes) {
    NVFP4_CHECK_CUDA(cudaMalloc(&workspace, plan.workspace_bytes));
    plan.set_workspace(workspace);
  }
  cudaLaunchAttribute dependent = {cudaLaunchAttributeProgrammaticStreamSerialization};
  dependent.val.programmaticStreamSerializationAllowed = 1;
  nvfp4::enqueue(plan, {}, &dependent);
  NVFP4_CHECK_CUDA(cudaFree(workspace));
}

}  // namespace emu
