// Which of the Hopper kernel's parts serve an Operation. Each is defined in the file named.
#pragma once

#include "orders/tiles.h"

namespace nvfp4::sm90 {

template <int kRows, int kStages>
struct PackedTokens;  // tokens_packed.cuh
template <int kRows, class Tokens>
struct StagedTokens;  // tokens_staged.cuh
template <class Decode>
struct DirectTokens;  // tokens_direct.cuh

template <class Tile>
struct GatedOutput;  // output.cuh
template <class Tile>
struct LinearOutput;  // output_linear.cuh

template <class Tile>
struct WeightPrefetch;  // prefetch.cuh, where Op::kDependent

// wgmma must see tokens and weights in one order of K. It is cheaper to reorder 16-bit tokens,
// until a CTA has 128 rows to itself: then shared memory has not the bandwidth, and the weights are
// reordered instead.
template <class Tokens, int kRows, int kStages>
using TokenFeedFor =
    std::conditional_t<Tokens::kPacked, PackedTokens<kRows, kStages>,
                       std::conditional_t<kRows == 128, DirectTokens<typename Tokens::Decode>,
                                          StagedTokens<kRows, Tokens>>>;

template <class Tile>
using OutputFor = std::conditional_t<Tile::Epilogue::kGated, GatedOutput<Tile>, LinearOutput<Tile>>;

}  // namespace nvfp4::sm90
