// The pairwise kernel's sizes, its argument and its shared memory.
#pragma once

#include "core/divisor.cuh"
#include "kernels/portable/output.cuh"
#include "kernels/portable/output_linear.cuh"
#include "orders/dense.h"
#include "orders/expert_ids.cuh"
#include "orders/router_weights.cuh"

namespace nvfp4::pairwise {

using portable::lane;
using portable::u32;
using portable::UnitStage;

inline constexpr int kWarps = 16, kThreads = 32 * kWarps;
inline constexpr int kMostTerms = 256, kMostItems = kThreads / 8;  // Of a CTA.

// Down's rows of c are tokens. Those of the first product are pairs.
template <class Tokens_, class Epilogue_, bool kDown_>
struct Product {
  using Tokens = Tokens_;
  using Epilogue = Epilogue_;
  using Unit = portable::TileConfig<Operation<Tokens, Dense, Epilogue>, 8>;
  static constexpr bool kDown = kDown_;

  struct Params {
    Problem p;  // m counts the pairs.
    ExpertIds ids;
    const float* factors[2];  // Each expert's, for b1 and b2. The epilogue has none.
    RouterWeights weights;
    Divisor stages, pairs, top, rows;
    u32 terms;         // Of an item.
    u32 items, wider;  // Of a CTA. The first `wider` have one item more.
    typename Epilogue::Params epilogue;
  };
};

// Where a term's operands start, and how much of N and of K lies from there on.
struct alignas(16) Sources {
  const char *codes[2], *scales[2], *token;
  u32 rows_left, k_left;
};

// A term's sums take the place of its sources: for each row of an octet, those of the two sides.
union Term {
  Sources sources;
  float2 sums[8];
};

struct alignas(128) Buffers {
  UnitStage units[2];
  uint4 token[8][4];  // By a lane's word of codes, and lane % 4.
};

struct Shared {
  Buffers warps[kWarps];
  Term terms[kMostTerms];
};

static_assert(sizeof(Shared) <= 99 * 1024, "it must fit a GeForce's SM, and Hopper's twice");

}  // namespace nvfp4::pairwise
