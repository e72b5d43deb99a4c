// One product and a bias.
#include "bindings/library/exports.h"
#include "epilogues/linear.cuh"
#include "ops/product.cuh"

NVFP4_EXPORT(nvfp4::Product<nvfp4::Linear<nvfp4::BuiltTokens::kPacked>>)
