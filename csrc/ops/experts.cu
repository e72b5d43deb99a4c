// A layer of gated experts.
#include "bindings/library/exports.h"
#include "epilogues/gated.cuh"
#include "ops/expert_layer.cuh"

NVFP4_EXPORT(nvfp4::ExpertLayer<nvfp4::Gated<false>>)
