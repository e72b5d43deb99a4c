// The portable kernel with the parts that only the library uses.
#pragma once

#include "kernels/portable/configs.cuh"
#include "kernels/portable/configs_experts.cuh"
#include "kernels/portable/order_experts.cuh"
#include "kernels/portable/output_linear.cuh"
#include "kernels/portable/tokens_16bit.cuh"
