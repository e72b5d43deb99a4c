// One instance of the Blackwell kernel, named by -DROWS, -DCOLUMNS and -DLEAD. Edited sources build
// several times faster with this than with all of the contest's.
#include "emulated_launch.h"
#include "epilogues/silu.cuh"
#include "host/dispatch.h"
#include "kernels/sm100/configs.cuh"
#include "orders/dense.h"
#include "problem.h"

struct PackedTokens {
  static constexpr bool kPacked = true;
};

void emulator_entry(const emu::Arguments& in) {
  using namespace nvfp4;
  const auto config = sm100::config<Operation<PackedTokens, Dense, Silu>, ROWS, COLUMNS, LEAD>("");
  emu::launch(config.plan(checked_problem(in), current_gpu(), 0));
}
