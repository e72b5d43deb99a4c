// Two products and a gate.
#include "bindings/library/exports.h"
#include "epilogues/gated.cuh"
#include "ops/product.cuh"

NVFP4_EXPORT(nvfp4::Product<nvfp4::Gated<nvfp4::BuiltTokens::kPacked>>)
