// Our kernels, with the dispatch of a GPU build.
#include "contest/kernels.cu"
#include "emulated_launch.h"
#include "problem.h"

void emulator_entry(const emu::Arguments& in) {
  emu::launch(nvfp4::plan(checked_problem(in), in.has("config") ? in.text("config") : ""));
}

extern "C" __attribute__((visibility("default"))) const char* dual_gemm_configs() {
  static std::string lines;
  lines.clear();
  for (const std::string& name : nvfp4::config_names()) lines += name + "\n";
  return lines.c_str();
}
