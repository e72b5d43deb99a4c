// A layer of gated experts with NVFP4 activations.
#include "bindings/library/exports.h"
#include "epilogues/gated.cuh"
#include "ops/quantized_expert_layer.cuh"

NVFP4_EXPORT(nvfp4::QuantizedExpertLayer<nvfp4::Gated<true>>)
