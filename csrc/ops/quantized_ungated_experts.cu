// A layer of experts with a squared ReLU, no gate, and NVFP4 activations.
#include "bindings/library/exports.h"
#include "ops/quantized_expert_layer.cuh"

NVFP4_EXPORT(nvfp4::QuantizedExpertLayer<nvfp4::SquaredRelu<true>>)
