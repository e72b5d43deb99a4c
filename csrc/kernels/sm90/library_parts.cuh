// The Hopper kernel with the parts that only the library uses.
#pragma once

#include "kernels/sm90/configs.cuh"
#include "kernels/sm90/output_linear.cuh"
#include "kernels/sm90/prefetch.cuh"
#include "kernels/sm90/tokens_direct.cuh"
#include "kernels/sm90/tokens_staged.cuh"
#include "orders/routed_tiles.cuh"
