// Loads and decodes one octet of NVFP4 tokens. This is the model for the other feed of tokens.
#pragma once

#include "core/decode.cuh"
#include "kernels/portable/cut.cuh"
#include "ptx/cluster.cuh"
#include "ptx/mma.cuh"

namespace nvfp4::portable {

// They are never gathered. With kAligned, an octet starts at a multiple of 8 rows.
template <bool kAligned>
struct PackedTokens {
  struct Stage {
    OctetCodes codes;
    u32 scales[32];
  };

  // Comes before a tile's loads. It keeps no address, as 16 tokens leave no register for one.
  template <class Order>
  __device__ void aim(const Order&, const Place&, u32 /*first*/) {}

  // Requests the stage at `k` of the tile's rows from `first` on.
  __device__ void load(Stage& to, const Problem& p, const Place& tile, u32 first, u32 k) const {
    const u32 lane = ptx::fresh_tid() % 32, row = tile.first_row + first;
    const char* codes = row_of(p.a, tile.batch, row + lane / 8) + (k / 2 + lane % 8 * 16);
    for (int i : {0, 4}) {
      ptx::cp_async(to.codes[copied_to(i / 4)], codes + i * p.a.row_stride_bytes,
                    first + i + lane / 8 < tile.rows && k + lane % 8 * 32 < p.k);
    }
    const u32 own = kAligned ? row : row + lane % 8, skip = kAligned ? lane % 8 * 16 : 0;
    const char* scales = scales_of(p.a, tile.batch, k) + uint64_t{own / 128 * 8} * p.k;
    ptx::cp_async(to.scales[lane],
                  scales + (scale_word_offset(own) + skip + lane / 8 * kScaleBlockBytes),
                  first + lane % 8 < tile.rows && k + lane / 8 * kScaleBlockK < p.k);
  }

  __device__ static auto read(const Stage& from) {
    return OctetShare<ToFloat16>::of(from.codes, from.scales);
  }
};

}  // namespace nvfp4::portable
