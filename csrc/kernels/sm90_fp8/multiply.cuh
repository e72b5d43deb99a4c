// A consumer's main loop. It rounds a stage of weights, and multiplies it by the tile's tokens in
// one or more passes. The two consumers drift apart by themselves, so that one rounds while the
// other multiplies. Making them take turns is slower.
//
// wgmma adds FP8 products with about 14 significant bits. So it sums only one pass at a time, and
// that is then added to the fp32 sums, as DeepGEMM does.
//
// The limit is how long a warp takes to get through its own instructions. So the tile is as high as
// the registers allow, and all that can stall is begun early: shared memory takes up to 200 cycles
// to answer while wgmma is reading it.
#pragma once

#include "kernels/sm90/multiply.cuh"
#include "kernels/sm90_fp8/tile.cuh"
#include "kernels/sm90_fp8/weights.cuh"
#include "ptx/wgmma_fp8.cuh"

namespace nvfp4::sm90_fp8 {

template <class Tile>
class Fp8Multiplier {
 public:
  // Each thread of the consumers makes one table.
  __device__ explicit Fp8Multiplier(const Cta<Tile>& cta) : shared_(cta.shared) {
    static_assert(Tables::kCount == Tile::kConsumers * kWarpgroupThreads);
    shared_.tables.make(threadIdx.x - kWarpgroupThreads);
    ptx::bar_sync(/*barrier=*/1, Tables::kCount);
  }

  // Sets `sums` to the products over one piece, whose weights start at row `column`.
  __device__ void multiply(typename Tile::Sums& sums, uint32_t halves, uint32_t column) {
    const uint32_t own = first_column<Tile>();
    const RowOffsets at(own + twist<Tile>(own), Tile::kWidth % kScaleBlockRows ? column : 0);
    auto& ring = shared_.weights;
    StageScales scales;
    HalfStage packed[2];
    uint4 fragments[2][4];
    float partial[kPassSums];
    uint32_t multipliers;  // Those of the stage that is being multiplied.

    const auto load_scales = [&] {
      ring.wait_until_loaded(cursor());
      scales = {ring.stages[cursor().stage], at};
    };
    const auto load = [&](int half) {
      packed[half].load(ring.stages[cursor().stage], at, half, scales, shared_.tables);
    };
    // The second half is loaded as soon as there is room for it.
    const auto round_first_half = [&] {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i == (Tile::kHasSpareRegisters ? 0 : 2)) load(1);
        fragments[0][i] = ptx::pinned(packed[0].fragment(i));
      }
    };
    const auto add = [&](int pass) {
#pragma unroll
      for (int i = 0; i < kPassSums; ++i) {
        float& sum = sums[0][pass * kPassSums + i];
        sum = fmaf(partial[i], ToFp8::divisor(multipliers, i / 2 % 2), sum);
      }
    };

#pragma unroll
    for (float& sum : sums[0]) sum = 0;
    load_scales(), load(0), round_first_half();
    wait_for_pass(0);
#pragma unroll 1
    for (int left = halves - 2;; left -= 2) {
      multipliers = scales.multipliers;
      start_half<false>(partial, fragments[0]);
      if (Tile::kPasses > 1) wait_for_pass(1);
#pragma unroll
      for (int i = 0; i < 4; ++i) fragments[1][i] = packed[1].fragment(i);
      start_half<true>(partial, fragments[1]);
      release_weights();
#pragma unroll
      for (int pass = 1; pass < Tile::kPasses; ++pass) {
        if (pass > 1) wait_for_pass(pass);
        end_pass(partial, pass - 1), add(pass - 1);
        start_half<false>(partial, fragments[0]);
        start_half<true>(partial, fragments[1]);
      }
      ++stage_;
      if (left <= 0) break;

      // The next stage is begun under the last pass, and its rounding mingles with the additions.
      load_scales();
      if (Tile::kHasSpareRegisters) load(0);
      wait_for_pass(0);
      end_pass(partial, -1);
      if (!Tile::kHasSpareRegisters) load(0);
      add(Tile::kPasses - 1), round_first_half();
    }
    end_pass(partial, -1), add(Tile::kPasses - 1);
  }

 private:
  static constexpr int kPassSums = Tile::kPassRows / 2;

  __device__ typename Tile::Weights::Cursor cursor() const {
    return {int(stage_ % Tile::kStages), stage_ / Tile::kStages % 2};
  }

  __device__ void release_weights() const {
    auto at = cursor();
    __syncwarp();
    shared_.weights.release(at);
  }

  // Passes are counted from this stage's first, so -1 is the last of the stage before.
  __device__ void wait_for_pass(int pass) const {
    shared_.pass_loaded.wait(stage_ * Tile::kPasses + pass);
  }

  // Starts the four wgmmas of the next slot.
  template <bool kAdds>
  __device__ void start_half(float (&partial)[kPassSums], const uint4 (&fragments)[4]) {
    constexpr int kWgmmaBytes = 32;
    const uint64_t tokens = ptx::wgmma_descriptor(shared_address(shared_.slots[slot_.stage]));
    slot_.advance();
    ptx::wgmma_fence();
    ptx::wgmma_e4m3<kAdds>(partial, fragments[0], tokens);
#pragma unroll
    for (int i = 1; i < 4; ++i) {
      ptx::wgmma_e4m3<true>(partial, fragments[i], tokens + i * kWgmmaBytes / 16);
    }
    ptx::wgmma_commit_group();
  }

  // This warp arrives in both CTAs, since both write to its slots.
  __device__ void end_pass(float (&partial)[kPassSums], int pass) const {
    ptx::wgmma_wait_group<0>();
    ptx::pin_registers(partial);
    const uint32_t lane = threadIdx.x % 32;
    const uint32_t barrier = shared_.pass_done.of(stage_ * Tile::kPasses + pass);
    if (lane < kPairCtas) ptx::mbarrier_arrive_cluster(ptx::mapa(barrier, lane));
  }

  typename Tile::Shared& shared_;
  RingCursor<Tile::kSlots> slot_;
  uint32_t stage_ = 0;  // Counted over the whole launch.
};

}  // namespace nvfp4::sm90_fp8
