// A dense product in one launch, with or without a gate.
#pragma once

#include "host/calls.h"
#include "host/dispatch.h"
#include "ops/kernels.cuh"
#include "orders/dense.h"

namespace nvfp4 {

inline ScaledProblem problem_of(const ProductCall& call) {
  const auto operand = [&](const void* data, int64_t stride, const void* scales, int rows) {
    return Operand{data, stride, stride * rows, scales, blocked_scale_bytes(rows, call.k)};
  };
  const Operand a = operand(call.a, call.a_stride, call.sfa, call.m);
  const Operand b1 = operand(call.b1, call.b1_stride, call.sfb1, call.n);
  const Operand b2 = call.b2 ? operand(call.b2, call.b2_stride, call.sfb2, call.n) : b1;
  return {{call.m, call.n, call.k, 1, a, b1, b2, call.c},
          call.output_type,
          {call.alpha1, float(call.value1)},
          {call.alpha2, float(call.value2)},
          call.row_factors,
          call.activation,
          call.limit,
          call.bias,
          call.alpha_by_column != 0};
}

#if NVFP4_HAS_TCGEN05
// A name is a tile's tokens by its columns, and "t" marks a swapped one.
template <class Op>
Configs<ScaledProblem> blackwell_configs() {
  using sm100::config, sm100::swapped_config;
  if constexpr (Op::Epilogue::kGated) {
    return {config<Op, 256, 64, 0>("256x64"), config<Op, 256, 128, 3>("256x128"),
            config<Op, 192, 128, 3>("192x128"), swapped_config<Op, 192, 256>("192x256t"),
            swapped_config<Op, 384, 128>("384x128t")};
  } else {
    return {config<Op, 256, 64, 0>("256x128"), config<Op, 256, 128, 0>("256x256"),
            swapped_config<Op, 192, 256>("192x256t"), swapped_config<Op, 192, 512>("192x512t"),
            swapped_config<Op, 384, 256>("384x256t")};
  }
}
#endif

template <class Op>
Configs<ScaledProblem> product_configs() {
  Configs<ScaledProblem> configs;
#if NVFP4_HAS_WGMMA
  using sm90::kAlone, sm90::kShareA, sm90::kSplitK;
  configs.push_back(sm90::config<Op, 16, 128, kAlone>("16x128"));
  configs.push_back(sm90::config<Op, 32, 128, kAlone>("32x128"));
  configs.push_back(sm90::config<Op, 64, 64, kShareA>("64x64"));
  configs.push_back(sm90::config<Op, 64, 128, kShareA>("64x128"));
  configs.push_back(sm90::config<Op, 96, 128, kShareA>("96x128"));
  configs.push_back(sm90::config<Op, 112, 128, kShareA>("112x128"));
  configs.push_back(sm90::config<Op, 128, 96, kShareA>("128x96"));
  configs.push_back(sm90::config<Op, 128, 128, kShareA>("128x128"));
  configs.push_back(sm90::config<Op, 144, 128, kShareA>("144x128"));
  configs.push_back(sm90::config<Op, 32, 64, kSplitK>("32x64/2"));
  configs.push_back(sm90::config<Op, 64, 64, kSplitK>("64x64/2"));
  if constexpr (Op::Tokens::kPacked) {  // DirectTokens reorders only 256 rows of weights.
    configs.push_back(sm90::config<Op, 128, 96, kSplitK>("128x96/2"));
  }
  configs.push_back(sm90::config<Op, 128, 128, kSplitK>("128x128/2"));
  if constexpr (!Op::Tokens::kPacked) {
    configs.push_back(sm90_few::config<Op, 1>("few1"));
    configs.push_back(sm90_few::config<Op, 8>("few8"));
    configs.push_back(sm90_few::config<Op, 16>("few16"));
    configs.push_back(sm90_few::config<Op, 32>("few32"));
    configs.push_back(sm90_few::config<Op, 48>("few48"));
    configs.push_back(sm90_few::config<Op, 64>("few64"));
  }
#elif NVFP4_HAS_TCGEN05
  if constexpr (Op::Tokens::kPacked) configs = blackwell_configs<Op>();
#elif NVFP4_HAS_FP4_MMA_SYNC
  if constexpr (Op::Tokens::kPacked) configs = sm120::dense_configs<Op>();
#endif
#if !NVFP4_HAS_WGMMA
  if constexpr (!Op::Tokens::kPacked) {
    configs.push_back(tall::config<Op, 64>("tall64"));
    configs.push_back(tall::config<Op, 128>("tall128"));
  }
#endif
  configs.push_back(portable::config<Op, 8>("mma8"));
  configs.push_back(portable::config<Op, 16>("mma16"));
  configs.push_back(portable::config<Op, 24>("mma24"));
  return configs;
}

template <class Epilogue>
struct Product {
  using Call = ProductCall;

  static const Configs<ScaledProblem>& configs() {
    static const auto all = product_configs<LibraryOperation<Dense, Epilogue>>();
    return all;
  }

  static Choice choose(const Call& call, const Gpu& gpu, std::string_view name) {
    return nvfp4::choose(configs(), problem_of(call), gpu, name);
  }

  static int64_t workspace_bytes(const Call& call, const Gpu& gpu, Choice choice) {
    return plan(call, gpu, choice).workspace_bytes;
  }

  template <class Launch>
  static void run(const Call& call, const Gpu& gpu, Choice choice, void* workspace, Launch launch) {
    Plan only = plan(call, gpu, choice);
    if (only.workspace_bytes) only.set_workspace(workspace);
    launch(only);
  }

 private:
  static Plan plan(const Call& call, const Gpu& gpu, Choice choice) {
    return configs()[choice.config].plan(problem_of(call), gpu, choice.variant);
  }
};

}  // namespace nvfp4
