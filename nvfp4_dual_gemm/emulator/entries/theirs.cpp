// Calls the dual_gemm_entry of a source that has no emulator_entry of its own.
#include "problem.h"

extern "C" void dual_gemm_entry(void* a, void* b1, void* b2, void* sfa, void* sfb1, void* sfb2,
                                void* c, int m, int n, int k);

void emulator_entry(const emu::Arguments& in) {
  const nvfp4::Problem p = checked_problem(in);
  // That function is told no strides and no L.
  nvfp4::require(p.l == 1, "a must have L = 1 for a source, but has ", p.l);
  for (const char* name : {"a", "b1", "b2"}) {
    const emu::Tensor& t = in.tensor(name);
    nvfp4::require(t.sizes[0] <= 1 || p.k == 0 || t.strides[0] == p.k / 2, name,
                   " must have dense rows for a source, but has a row stride of ", t.strides[0]);
  }
  dual_gemm_entry(in.pointer("a"), in.pointer("b1"), in.pointer("b2"), in.pointer("sfa_blocked"),
                  in.pointer("sfb1_blocked"), in.pointer("sfb2_blocked"), p.c, p.m, p.n, p.k);
}
