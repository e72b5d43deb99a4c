// The instances that dual_gemm and gemm both have.
#pragma once

#include "library/unit.cuh"

namespace nvfp4 {

template <class Op>
Configs<Operation> dense_configs() {
  Configs<Operation> configs;
#if NVFP4_ARCH == 90
  using sm90::Pairing;
  configs.push_back(sm90::config<Op, 16, 128, Pairing::kNone>("16x128"));
  configs.push_back(sm90::config<Op, 32, 128, Pairing::kNone>("32x128"));
  configs.push_back(sm90::config<Op, 64, 64, Pairing::kShareA>("64x64"));
  configs.push_back(sm90::config<Op, 64, 128, Pairing::kShareA>("64x128"));
  configs.push_back(sm90::config<Op, 96, 128, Pairing::kShareA>("96x128"));
  configs.push_back(sm90::config<Op, 112, 128, Pairing::kShareA>("112x128"));
  configs.push_back(sm90::config<Op, 128, 96, Pairing::kShareA>("128x96"));
  configs.push_back(sm90::config<Op, 128, 128, Pairing::kShareA>("128x128"));
  configs.push_back(sm90::config<Op, 144, 128, Pairing::kShareA>("144x128"));
  configs.push_back(sm90::config<Op, 32, 64, Pairing::kSplitK>("32x64/2"));
  configs.push_back(sm90::config<Op, 64, 64, Pairing::kSplitK>("64x64/2"));
  if constexpr (Op::Activations::kPacked) {  // DirectActivations reorders only 256 rows of weights.
    configs.push_back(sm90::config<Op, 128, 96, Pairing::kSplitK>("128x96/2"));
  }
  configs.push_back(sm90::config<Op, 128, 128, Pairing::kSplitK>("128x128/2"));
#elif NVFP4_ARCH == 100
  if constexpr (Op::Activations::kPacked && Op::Epilogue::kGated) {
    configs.push_back(sm100::config<Op, 256, 64, 0>("256x64"));
    configs.push_back(sm100::config<Op, 256, 128, 3>("256x128"));
    configs.push_back(sm100::config<Op, 192, 128, 3>("192x128"));
  } else if constexpr (Op::Activations::kPacked) {
    configs.push_back(sm100::config<Op, 256, 64, 0>("256x128"));
    configs.push_back(sm100::config<Op, 256, 128, 0>("256x256"));
  }
#endif
  configs.push_back(portable::config<Op, 8>("mma8"));
  configs.push_back(portable::config<Op, 16>("mma16"));
  configs.push_back(portable::config<Op, 24>("mma24"));
  return configs;
}

void nvfp4_plan(const Operation& operation, const char* config, Plan& plan) {
  plan = dispatch(nvfp4_configs(), operation, config);
}

}  // namespace nvfp4
