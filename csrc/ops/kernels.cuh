// The kernels that the library's products and experts may use on the GPU being built for.
#pragma once

#include "core/features.h"
#include "core/tokens_16bit.cuh"
#include "kernels/portable/library_parts.cuh"

#if NVFP4_HAS_WGMMA
#include "kernels/sm90/library_parts.cuh"
#include "kernels/sm90_few/configs.cuh"
#elif NVFP4_HAS_TCGEN05
#include "kernels/sm100/library_parts.cuh"
#elif NVFP4_HAS_FP4_MMA_SYNC
#include "kernels/sm120/configs.cuh"
#include "orders/routed_tiles.cuh"
#endif

#if !NVFP4_HAS_WGMMA
#include "kernels/tall/configs.cuh"
#endif

namespace nvfp4 {

using BuiltTokens = NVFP4_TOKENS;  // Each build names one: see core/operation.h.

template <class Order, class Epilogue>
using LibraryOperation = Operation<BuiltTokens, Order, Epilogue, /*kDependent=*/true>;

}  // namespace nvfp4
