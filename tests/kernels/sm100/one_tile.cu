// One instance of the Blackwell kernel, named by -DROWS, -DCOLUMNS and -DLEAD. Edited sources build
// several times faster with this than with all of the contest's.
#include "core/dispatch.cuh"
#include "emulated_launch.h"
#include "epilogue/silu.cuh"
#include "problem.h"
#include "sm100/configs.cuh"

struct Op {
  using Problem = nvfp4::Problem;
  using Epilogue = nvfp4::Silu;
};

void emulator_entry(const emu::Arguments& in) {
  const auto config = nvfp4::sm100::config<Op, ROWS, COLUMNS, LEAD>("the only one");
  emu::launch(nvfp4::dispatch({config}, checked_problem(in)));
}
