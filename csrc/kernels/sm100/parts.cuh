// Which of the Blackwell kernel's parts serve an Operation. Each is defined in the file named.
#pragma once

#include "core/operation.h"

namespace nvfp4::sm100 {

struct GatedOutput;   // output_gated.cuh
struct LinearOutput;  // output_linear.cuh

template <class Op>
struct Parts {
  static_assert(Op::Tokens::kPacked, "FP4 tensor cores take NVFP4 tokens");
  static_assert(kHasOrder<Op, Dense>, "the Blackwell kernel's order is dense");
  static_assert(sizeof(typename Op::Epilogue::Output) == 2, "its strips hold 16-bit outputs");

  using Output = std::conditional_t<Op::Epilogue::kGated, GatedOutput, LinearOutput>;
};

}  // namespace nvfp4::sm100
