// A layer of experts with a squared ReLU and no gate.
#include "bindings/library/exports.h"
#include "ops/expert_layer.cuh"

NVFP4_EXPORT(nvfp4::ExpertLayer<nvfp4::SquaredRelu<false>>)
