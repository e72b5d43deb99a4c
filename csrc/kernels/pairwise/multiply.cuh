// A warp's main loop.
#pragma once

#include "kernels/pairwise/feed.cuh"

namespace nvfp4::pairwise {

// What multiplies a term's sums: the expert's factor for each side, and in down the router's
// weight.
struct Factors {
  float sides[2], weight;
};

// Lane i has the factors of the warp's ith term. The weights of two terms have been requested, and
// `token` is the first one's.
template <class P>
__device__ void multiply(const Feed& feed, Buffers& buffers, Queue queue, uint4 token,
                         Factors factors) {
  using Tokens = typename P::Tokens;
  using Share = portable::OctetShare<typename Tokens::Decode>;
  constexpr auto mma = ptx::mma_m16n8k16<typename Tokens::Decode::Element>;

#pragma unroll 1
  for (u32 turn = 0; queue; queue = queue.rest(), turn ^= 1) {
    UnitStage& unit = buffers.units[turn];
    ptx::cp_async_wait<1>();
    __syncwarp();
    const Share sides[] = {Share::of(unit.codes[0], unit.scales[0]),
                           Share::of(unit.codes[1], unit.scales[1])};
    __syncwarp();
    feed.request_weights(queue.rest().rest(), unit);

    buffers.token[lane() % 8][lane() / 8] = Tokens::arrange(token);
    __syncwarp();
    token = feed.load_token(queue.rest());

    // Every column of the MMAs is the same token.
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint4 v = sides[0].word(i), w = sides[1].word(i), x = buffers.token[i][lane() % 4];
      mma(sum, {v.x, w.x, v.y, w.y}, x.x, x.y);
      mma(sum, {v.z, w.z, v.w, w.w}, x.z, x.w);
    }

    const auto of_term = [&](float own) { return __shfl_sync(~0u, own, queue.front()); };
    const float first = of_term(factors.sides[0]);
    const float second = P::Epilogue::kGated ? of_term(factors.sides[1]) : first;
    const float weight = P::kDown ? of_term(factors.weight) : 1;
    if (lane() % 4 == 0) {
      feed.front(queue).sums[lane() / 4] = {sum.x * Tokens::kSumScale * first * weight,
                                            sum.z * Tokens::kSumScale * second * weight};
    }
  }
}

}  // namespace nvfp4::pairwise
