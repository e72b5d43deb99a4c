// A layer of experts with a squared ReLU and no gate, on Hopper's FP8 tensor cores.
#include "bindings/library/exports.h"
#include "ops/fp8_expert_layer.cuh"

NVFP4_EXPORT(nvfp4::Fp8ExpertLayer<nvfp4::SquaredRelu<true>>)
