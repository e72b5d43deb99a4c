// 16-bit tokens that TMA writes straight into the slots, in their own order of K. Meanwhile
// the decoder's warps put each stage of weights in that order, still packed, where it lies.
#pragma once

#include "core/tokens_16bit.cuh"
#include "kernels/sm90/slots.cuh"

namespace nvfp4::sm90 {

// Of every 16 of K, wgmma takes codes 2c, 2c + 1, 2c + 8 and 2c + 9 from lane c of a quad: bytes c
// and c + 4. This turns 32 codes into a word for each lane. Decode::word then gives the first 16 in
// its registers x and y, and the others in z and w.
__device__ inline uint4 deal_to_lanes(uint4 codes) {
  const auto firsts = [](uint32_t x, uint32_t y) {
    return ptx::lop3_select(0x0F0F0F0F, x, y << 4);
  };
  const auto seconds = [](uint32_t x, uint32_t y) {
    return ptx::lop3_select(0x0F0F0F0F, x >> 4, y);
  };
  const uint32_t a = firsts(codes.x, codes.y), b = firsts(codes.z, codes.w);
  const uint32_t c = seconds(codes.x, codes.y), d = seconds(codes.z, codes.w);
  // The bytes of those four, transposed.
  const uint32_t ab01 = __byte_perm(a, b, 0x5140), ab23 = __byte_perm(a, b, 0x7362);
  const uint32_t cd01 = __byte_perm(c, d, 0x5140), cd23 = __byte_perm(c, d, 0x7362);
  return {__byte_perm(ab01, cd01, 0x5410), __byte_perm(ab01, cd01, 0x7632),
          __byte_perm(ab23, cd23, 0x5410), __byte_perm(ab23, cd23, 0x7632)};
}

template <class Decode>
struct DirectTokens {
  static constexpr int kRows = 128, kWeightRows = 256, kStages = 3;
  static constexpr int kRegisters = 56;

  struct Shared {
    // A lane now needs every scale of its rows, so they are decoded once: 8 for each half.
    uint4 scales[kStages][2][kWeightRows];
    uint64_t reordered[kStages * 2];  // Also for each half.
  };

  // A lane's share of one row of weights, for half of a stage. Compare RowShare.
  class WeightShare {
   public:
    template <class CtaShared, class Cursor>
    __device__ static void wait(CtaShared& shared, Cursor at, int half) {
      ptx::mbarrier_wait(shared_address(&shared.a.reordered[2 * at.stage + half]), at.phase);
    }

    template <class CtaShared>
    __device__ void load(const CtaShared& shared, int stage, int half, RowOffsets at, int matrix,
                         int next) {
      const uint32_t row = matrix * kScaleBlockRows + (at.codes / kStageRowBytes ^ next);
      codes_ = ptx::ld_shared_v4(shared_address(shared.weights.stages[stage].codes[matrix]) +
                                 at.codes_of(half, next));
      scales_ = ptx::ld_shared_v4(shared_address(&shared.a.scales[stage][half][row]));
    }

    __device__ uint4 decode(int step, int word) const {
      const int i = step % 2 * 2 + word;
      const auto& pair = reinterpret_cast<const typename Decode::Pair&>((&scales_.x)[i]);
      const uint4 first = Decode::word((&codes_.x)[i], pair, false);
      const uint4 second = Decode::word((&codes_.x)[i], pair, true);
      return {first.x, first.y, second.z, second.w};
    }

   private:
    uint4 codes_, scales_;
  };

  using Params = CUtensorMap;

  static double slowdown(int) { return 1.03; }

  static Params params(const Problem& p) {
    return encode_tensor_map(p.a.data, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, {p.k, p.m, p.l},
                             {p.a.row_stride_bytes, p.a.batch_stride_bytes},
                             {kScaleBlockK, kRows / kPairCtas}, CU_TENSOR_MAP_SWIZZLE_128B);
  }

  // It stands in for the decoder's warps, at the barrier on which a courier waits.
  template <class Tile>
  struct SlotLoader {
    static_assert(!Tile::kRouted && Tile::kSplitsK && Tile::kStages == kStages);
    static_assert(Tile::kProducts * Tile::kWidth == kWeightRows);
    const Cta<Tile>& cta;

    __device__ void start(int warps) const {
      ptx::prefetch_tensormap(cta.params.a);
      init_barriers(cta.shared.a.reordered, warps);
    }

    __device__ void run() const {
      SlotWriter<Tile> slots{cta};
      cta.for_each_piece([&](Piece piece) {
        const Place place = cta.locate(piece.tile);
        uint32_t k = piece.first * kHalfK;
        walk_halves(piece.halves, [&](int half, int) {
          for (int step = 2 * half; step < 2 * half + 2; ++step, k += kScaleBlockK) {
            const uint32_t written = shared_address(&cta.shared.slot_written[step]);
            slots.wait_until_consumed(step);
            ptx::mbarrier_arrive_expect_tx(written, sizeof(typename Tile::Slot));
            for (uint32_t row : {0, Tile::kOutputRows}) {
              ptx::tma_load(cta.own_rows(step) + row * Tile::kSlotRowBytes, cta.params.a,
                            {k, place.row + cta.source_row(row), place.batch}, written,
                            ptx::CachePolicy::kEvictNormal);
            }
            for (int i = 1; i < kWarpgroupWarps; ++i) ptx::mbarrier_arrive(written);
          }
          slots.phases.of_half[half] ^= 1;
        });
      });
    }
  };

  template <class Tile>
  __device__ static SlotLoader<Tile> loader(const Cta<Tile>& cta) {
    return {cta};
  }

  // A thread takes half of a row at a time. This choice of rows spreads codes and scales alike over
  // the banks.
  template <class Tile>
  __device__ static void decode(const Cta<Tile>& cta, SlotWriter<Tile>&, int warp) {
    const uint32_t lane = threadIdx.x % 32, own_row = lane % 8 + 8 * warp + lane / 8 * 32;
    auto& ring = cta.shared.weights;
    typename Tile::Weights::Cursor at;
    cta.for_each_piece([&](Piece piece) {
      for (uint32_t done = 0; done < piece.halves; done += 2, at.advance()) {
        auto* codes = reinterpret_cast<uint4(*)[8]>(ring.stages[at.stage].codes);
        const uint8_t* scales = *ring.stages[at.stage].scales + scale_word_offset(own_row);
        ring.wait_until_loaded(at);
#pragma unroll
        for (uint32_t half : {0, 1}) {
#pragma unroll
          for (uint32_t block : {0, 1}) {
            const uint32_t row = own_row + block * kScaleBlockRows;
            const uint4 pairs = decoded(scales + (2 * block + half) * 2 * kScaleBlockBytes);
            reorder(codes[row], 4 * half ^ lane % 8);
            cta.shared.a.scales[at.stage][half][row] = pairs;
          }
          if (half == 1) ptx::fence_proxy_async();  // TMA is the next to write here.
          __syncwarp();
          ptx::mbarrier_arrive_if(lane == 0,
                                  shared_address(&cta.shared.a.reordered[2 * at.stage + half]));
        }
      }
    });
  }

 private:
  // Gives vector c of half a row to lane c. They lie at `first`, exclusive-or 0 to 3.
  __device__ static void reorder(uint4* row, uint32_t first) {
    uint4 words[4];
    for (int i = 0; i < 4; ++i) words[i] = deal_to_lanes(row[first ^ i]);
    for (int c = 0; c < 4; ++c) {
      row[first ^ c] = {(&words[0].x)[c], (&words[1].x)[c], (&words[2].x)[c], (&words[3].x)[c]};
    }
  }

  // A row's scales in two successive blocks.
  __device__ static uint4 decoded(const uint8_t* scales) {
    const auto pair = [scales](int i) {
      const uint32_t four = *reinterpret_cast<const uint32_t*>(scales + i / 2 * kScaleBlockBytes);
      const typename Decode::Pair two = Decode::scales(four >> i % 2 * 16);
      return reinterpret_cast<const uint32_t&>(two);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }
};

}  // namespace nvfp4::sm90
