// A dense product on FP8 tensor cores, in two launches: rounding the tokens, and the product.
#pragma once

#include "kernels/quantize/to_fp8.cuh"
#include "kernels/sm90_fp8/configs.cuh"
#include "ops/product.cuh"

namespace nvfp4 {

// The call's tokens are 16-bit, and of the output's type.
template <class Epilogue>
struct Fp8Product {
  using Call = ProductCall;

  static const Configs<ScaledProblem>& configs() {
    using Op = LibraryOperation<Dense, Epilogue>;
    static const Configs<ScaledProblem> all = {
        sm90_fp8::config<Op, 64>("64x64"),      sm90_fp8::config<Op, 128>("128x64"),
        sm90_fp8::config<Op, 160>("160x64"),    sm90_fp8::config<Op, 192, 2>("192x64"),
        sm90_fp8::config<Op, 256, 2>("256x64"),
    };
    return all;
  }

  static Choice choose(const Call& call, const Gpu& gpu, std::string_view name) {
    return nvfp4::choose(configs(), problem_of(call), gpu, name);
  }

  static int64_t workspace_bytes(const Call& call, const Gpu& gpu, Choice choice) {
    // Only the sizes matter here, so the call's own tokens stand in for the scratch.
    const to_fp8::Scratch stand_in(call.m, call.k, reinterpret_cast<uintptr_t>(call.a));
    return to_fp8::Scratch(call.m, call.k, 0).end +
           plan(call, gpu, choice, stand_in).workspace_bytes;
  }

  template <class Launch>
  static void run(const Call& call, const Gpu& gpu, Choice choice, void* workspace, Launch launch) {
    const to_fp8::Scratch tokens(call.m, call.k, reinterpret_cast<uintptr_t>(workspace));
    Plan product = plan(call, gpu, choice, tokens);
    product.set_workspace(reinterpret_cast<void*>(tokens.end));
    launch(to_fp8::plan(call.a, call.a_stride, call.output_type, call.m, call.k, tokens));
    launch(product);
  }

 private:
  static Plan plan(const Call& call, const Gpu& gpu, Choice choice, const to_fp8::Scratch& tokens) {
    ScaledProblem p = problem_of(call);
    tokens.feed(p);
    return configs()[choice.config].plan(p, gpu, choice.variant);
  }
};

}  // namespace nvfp4
