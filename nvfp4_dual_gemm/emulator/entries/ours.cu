// Our kernels, with the dispatch of a GPU build.
#include "core/features.h"
#include "emulated_launch.h"
#include "problem.h"

#if NVFP4_HAS_FP4_MMA_SYNC
#include "ops/contest/geforce.cu"
#else
#include "ops/contest/any_gpu.cu"
#endif

void emulator_entry(const emu::Arguments& in) {
  emu::launch(nvfp4::plan(checked_problem(in), in.has("config") ? in.text("config") : ""));
}

extern "C" __attribute__((visibility("default"))) const char* nvfp4_config_names() {
  static std::string lines;
  lines.clear();
  for (const auto& config : nvfp4::kConfigs) (lines += config.name) += "\n";
  return lines.c_str();
}
