// One of the library's binaries, named by -DNVFP4_SOURCE, called through its C interface.
#include "emulator_entry.h"

#define QUOTED(text) #text
#define FILE_NAMED(name) QUOTED(name)
#include FILE_NAMED(NVFP4_SOURCE)

void emulator_entry(const emu::Arguments& in) {
  const auto check = [](const char* message) {
    if (message) throw std::runtime_error(message);
  };
  const void* call = in.pointer("call");
  Nvfp4Decision& decision = *in.pointer<Nvfp4Decision>("decision");
  check(nvfp4_choose(call, in.text("config"), &decision));
  if (in.has("only_choose")) return;
  void* workspace = nullptr;  // It starts as NaN.
  if (decision.workspace_bytes) NVFP4_CHECK_CUDA(cudaMalloc(&workspace, decision.workspace_bytes));
  check(nvfp4_run(call, &decision, workspace, nullptr));
  NVFP4_CHECK_CUDA(cudaFree(workspace));
}
