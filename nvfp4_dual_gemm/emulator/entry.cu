// Our kernel's host code, with the checks and the dispatch of a GPU build, behind the entry point
// that the emulator calls.
#include "contest/arguments.h"
#include "contest/kernels.cu"
#include "core/launch.h"

namespace {

struct Call {
  nvfp4::TensorView tensors[7];
  const char* config;
};

}  // namespace

extern "C" void dual_gemm_entry(void* request, void*, void*, void*, void*, void*, void*, int, int,
                                int) {
  const Call& call = *static_cast<const Call*>(request);
  nvfp4::Problem problem = nvfp4::contest_problem(call.tensors);
  // As a dependent launch, so that touching a tensor before griddepcontrol.wait is a fault.
  cudaLaunchAttribute dependent = {cudaLaunchAttributeProgrammaticStreamSerialization};
  dependent.val.programmaticStreamSerializationAllowed = 1;
  nvfp4::Plan plan = nvfp4::plan(problem, call.config);
  void* workspace = nullptr;
  if (plan.workspace_bytes) {
    NVFP4_CHECK_CUDA(cudaMalloc(&workspace, plan.workspace_bytes));
    plan.set_workspace(workspace);
  }
  nvfp4::enqueue(plan, {}, &dependent);
  NVFP4_CHECK_CUDA(cudaFree(workspace));
}

extern "C" __attribute__((visibility("default"))) const char* dual_gemm_configs() {
  static std::string lines;
  lines.clear();
  for (const std::string& name : nvfp4::config_names()) lines += name + "\n";
  return lines.c_str();
}
