// Two products and a gate, on Hopper's FP8 tensor cores.
#include "bindings/library/exports.h"
#include "epilogues/gated.cuh"
#include "ops/fp8_product.cuh"

NVFP4_EXPORT(nvfp4::Fp8Product<nvfp4::Gated<true>>)
