// The Blackwell kernel with the parts that only the library uses.
#pragma once

#include "kernels/sm100/configs.cuh"
#include "kernels/sm100/output_encoded.cuh"
#include "kernels/sm100/output_linear.cuh"
#include "kernels/sm100/swapped/configs.cuh"
