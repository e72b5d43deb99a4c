// The contest's call with factors or a bfloat16 output, which only the library's kernels take.
#define NVFP4_ACTIVATIONS Nvfp4
#include "emulated_launch.h"
#include "library/dual_gemm.cu"
#include "problem.h"

namespace {

nvfp4::Factor factor(const emu::Arguments& in, const char* name, const char* tensor_name) {
  return {in.pointer<const float>(tensor_name), in.has(name) ? float(in.real(name)) : 1.0f};
}

}  // namespace

void emulator_entry(const emu::Arguments& in) {
  nvfp4::Operation operation{checked_problem(in)};
  if (in.integer("is_bfloat16")) operation.output_type = nvfp4::OutputType::kBfloat16;
  operation.alpha1 = factor(in, "alpha1_value", "alpha1");
  operation.alpha2 = factor(in, "alpha2_value", "alpha2");
  nvfp4::Plan plan;
  nvfp4::nvfp4_plan(operation, in.has("config") ? in.text("config") : "", plan);
  emu::launch(plan);
}
