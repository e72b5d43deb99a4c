// A consumer's main loop. It rounds a stage of weights, and then multiplies it by the tile's tokens
// in one or more passes. The two consumers drift apart by themselves, so that one rounds while the
// other multiplies. Making them take turns is slower.
//
// wgmma adds FP8 products with about 14 significant bits. So it sums only one pass at a time, and
// that is then added to the fp32 sums, as DeepGEMM does.
//
// Each instruction of the rounding takes time from the tensor cores, however they are interleaved.
// So the tile is as high as the registers allow, which is why a tall one takes several passes.
#pragma once

#include "kernels/sm90/multiply.cuh"
#include "kernels/sm90_fp8/tile.cuh"
#include "kernels/sm90_fp8/weights.cuh"
#include "ptx/wgmma_fp8.cuh"

namespace nvfp4::sm90_fp8 {

template <class Tile>
class Fp8Multiplier {
 public:
  __device__ Fp8Multiplier(const Cta<Tile>& cta, int /*warp*/)
      : shared_(cta.shared),
        slot_free_(ptx::mapa(shared_address(shared_.slot_free), threadIdx.x % kPairCtas)) {}

  // Sets `sums` to the products over one piece, whose weights start at row `column`.
  __device__ void multiply(typename Tile::Sums& sums, uint32_t halves, uint32_t column) {
    const uint32_t own = first_column<Tile>();
    const RowOffsets at(own + twist<Tile>(own), Tile::kWidth % kScaleBlockRows ? column : 0);
    auto& ring = shared_.weights;
#pragma unroll
    for (float& sum : sums[0]) sum = 0;

#pragma unroll 1
    for (uint32_t done = 0; done < halves; done += 2) {
      ring.wait_until_loaded(ring_);
      const RoundedStage weights(ring.stages[ring_.stage], at);
#pragma unroll
      for (int pass = 0; pass < Tile::kPasses; ++pass) {
        float partial[kPassSums];
        const int first = start_half<false>(partial, weights.fragments[0]);
        const int second = start_half<true>(partial, weights.fragments[1]);
        if (pass == 0) ring.release(ring_);
        ptx::wgmma_wait_group<0>();
        ptx::pin_registers(partial);
        release_slot(first), release_slot(second);
#pragma unroll
        for (int i = 0; i < kPassSums; ++i) {
          float& sum = sums[0][pass * kPassSums + i];
          sum = fmaf(partial[i], weights.divisors[i / 2 % 2], sum);
        }
      }
    }
  }

 private:
  static constexpr int kPassSums = Tile::kPassRows / 2;

  // Starts the four wgmmas of the next slot, and returns which that is.
  template <bool kAdds>
  __device__ int start_half(float (&partial)[kPassSums], const uint4 (&fragments)[4]) {
    constexpr int kWgmmaBytes = 32;
    const int slot = slot_.stage;
    ptx::mbarrier_wait(shared_address(&shared_.slot_loaded[slot]), slot_.phase);
    slot_.advance();
    const uint64_t tokens = ptx::wgmma_descriptor(shared_address(shared_.slots[slot]));
    ptx::wgmma_fence();
    ptx::wgmma_e4m3<kAdds>(partial, fragments[0], tokens);
#pragma unroll
    for (int i = 1; i < 4; ++i) {
      ptx::wgmma_e4m3<true>(partial, fragments[i], tokens + i * kWgmmaBytes / 16);
    }
    ptx::wgmma_commit_group();
    return slot;
  }

  // This warp arrives in both CTAs, since both write to the slot.
  __device__ void release_slot(int slot) const {
    if (threadIdx.x % 32 < kPairCtas) {
      ptx::mbarrier_arrive_cluster(slot_free_ + slot * sizeof(uint64_t));
    }
  }

  typename Tile::Shared& shared_;
  const uint32_t slot_free_;
  typename Tile::Weights::Cursor ring_;
  RingCursor<Tile::kSlots> slot_;
};

}  // namespace nvfp4::sm90_fp8
