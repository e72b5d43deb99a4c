// Which of the portable kernel's parts serve an Operation. Each is defined in the file named.
#pragma once

#include "core/operation.h"

namespace nvfp4::portable {

template <bool kAligned>
struct PackedTokens;  // tokens_packed.cuh
template <class Tokens>
struct WideTokens;  // tokens_16bit.cuh

struct DenseTiles;     // order_dense.cuh
struct RoutedTiles;    // order_experts.cuh
struct UnsortedTiles;  // order_experts.cuh

struct GatedOutput;   // output.cuh
struct LinearOutput;  // output_linear.cuh

template <class Op>
struct Parts {
  using Tokens = typename Op::Tokens;
  static_assert(!Tokens::kPacked || !kHasOrder<Op, Unsorted>, "only 16-bit tokens can be unsorted");

  using TokenFeed =
      std::conditional_t<Tokens::kPacked, PackedTokens<kHasOrder<Op, Dense>>, WideTokens<Tokens>>;
  using Tiles =
      std::conditional_t<kHasOrder<Op, Dense>, DenseTiles,
                         std::conditional_t<kHasOrder<Op, Routed>, RoutedTiles, UnsortedTiles>>;
  using Output = std::conditional_t<Op::Epilogue::kGated, GatedOutput, LinearOutput>;
};

}  // namespace nvfp4::portable
