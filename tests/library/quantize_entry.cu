// The two quantise kernels, for the emulator.
#include "emulated_launch.h"
#include "emulator_entry.h"
#include "library/arguments.h"
#include "library/quantize.cu"
#include "library/quantize_tokens.cu"

void emulator_entry(const emu::Arguments& in) {
  using namespace nvfp4;
  const Activations x = checks::checked_tokens(in.tensor("x").as<TensorView>());
  const float* factor = in.pointer<float>("factor");
  void *codes = in.pointer("codes"), *scales = in.pointer("scales");
  float* row_factors = in.pointer<float>("row_factors");
  emu::launch(row_factors ? plan_quantize_tokens(x, factor, in.pointer<float>("other"), codes,
                                                 scales, row_factors)
                          : plan_quantize(x, {factor}, codes, scales));
}
