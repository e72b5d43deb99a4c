// What the library's files of instances share. Each is compiled for one format of activations.
#pragma once

#include "core/dispatch.cuh"
#include "library/activations.cuh"
#include "library/epilogue/gated.cuh"
#include "library/epilogue/plain.cuh"
#include "library/portable/orders.cuh"
#include "library/portable/plain.cuh"
#include "library/portable/tokens.cuh"
#include "portable/configs.cuh"

#if NVFP4_ARCH == 90
#include "library/sm90/activations.cuh"
#include "library/sm90/prefetch.cuh"
#include "library/sm90/routed.cuh"
#include "sm90/configs.cuh"
#elif NVFP4_ARCH == 100
#include "library/sm100/plain.cuh"
#include "sm100/configs.cuh"
#endif

namespace nvfp4 {

using Format = NVFP4_ACTIVATIONS;

// What a kernel is to compute. See `Contest` in contest/kernels.cu.
template <class Epilogue_, bool kRouted_ = false>
struct Library {
  using Problem = Operation;
  using Activations = Format;
  using Epilogue = Epilogue_;
  static constexpr bool kRouted = kRouted_;
};

}  // namespace nvfp4
