// One of the library's binaries, named by -DNVFP4_SOURCE, called through its C interface.
// Given a config, it only chooses. Otherwise it runs what was decided.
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
  check(in.has("config") ? nvfp4_choose(call, in.text("config"), &decision)
                         : nvfp4_run(call, &decision, in.pointer("workspace"), nullptr));
}
