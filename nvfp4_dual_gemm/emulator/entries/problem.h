// The contest's tensors, held to the same rules as in a GPU build.
#pragma once

#include "bindings/contest/arguments.h"
#include "emulator_entry.h"

inline nvfp4::Problem checked_problem(const emu::Arguments& in) {
  const auto view = [&](const char* name) { return in.tensor(name).as<nvfp4::TensorView>(); };
  return nvfp4::contest_problem({view("a"), view("b1"), view("b2"), view("sfa_blocked"),
                                 view("sfb1_blocked"), view("sfb2_blocked"), view("c")});
}
