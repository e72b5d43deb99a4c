// One product and a bias, on Hopper's FP8 tensor cores.
#include "bindings/library/exports.h"
#include "epilogues/linear.cuh"
#include "ops/fp8_product.cuh"

NVFP4_EXPORT(nvfp4::Fp8Product<nvfp4::Linear<true>>)
