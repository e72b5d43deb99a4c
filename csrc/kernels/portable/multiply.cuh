// A warp's main loop.
#pragma once

#include "kernels/portable/feed.cuh"

namespace nvfp4::portable {

// Adds one stage to a warp's sums. Those of successive octets and units lie `stride` apart.
//
// The sums stay in shared memory, so the loop is one unit long however wide the tile is. In
// registers they would leave room for too few warps.
template <class Tile, class Feed>
__device__ void multiply_stage(float4* sums, u32 stride, u32 units, Feed& feed) {
  using Decode = typename Tile::Tokens::Decode;
  using TokenFeed = typename Tile::TokenFeed;
  constexpr auto mma = ptx::mma_m16n8k16<typename Decode::Element>;
  constexpr int kOctets = Tile::kOctets;

  // The tokens are decoded once, and serve every unit.
  decltype(TokenFeed::read(*feed.buffers.tokens)) tokens[kOctets];
  feed.take([&] {
    for (int t = 0; t < kOctets; ++t) tokens[t] = TokenFeed::read(feed.buffers.tokens[t]);
  });
  uint4 x[kOctets][8];
  for (int i = 0; i < 8 * kOctets; ++i) x[i / 8][i % 8] = tokens[i / 8].word(i % 8);

#pragma unroll 1
  do {
    OctetShare<Decode> sides[2];
    float4 sum[kOctets];
    feed.take([&] {
      const UnitStage& unit = feed.next_buffer(feed.reading);
      for (int i : {0, 1}) sides[i] = OctetShare<Decode>::of(unit.codes[i], unit.scales[i]);
      for (int t = 0; t < kOctets; ++t) sum[t] = sums[t * stride];
    });
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint4 v = sides[0].word(i), w = sides[1].word(i);
      for (int t = 0; t < kOctets; ++t) mma(sum[t], {v.x, w.x, v.y, w.y}, x[t][i].x, x[t][i].y);
      for (int t = 0; t < kOctets; ++t) mma(sum[t], {v.z, w.z, v.w, w.w}, x[t][i].z, x[t][i].w);
    }
    for (int t = 0; t < kOctets; ++t, sums += stride) *sums = sum[t];
  } while (--units);
}

}  // namespace nvfp4::portable
