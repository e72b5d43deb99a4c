// A layer of gated experts, on Hopper's FP8 tensor cores.
#include "bindings/library/exports.h"
#include "epilogues/gated.cuh"
#include "ops/fp8_expert_layer.cuh"

NVFP4_EXPORT(nvfp4::Fp8ExpertLayer<nvfp4::Gated<true>>)
