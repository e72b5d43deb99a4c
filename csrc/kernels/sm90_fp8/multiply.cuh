// A consumer's main loop.
//
// wgmma adds FP8 products with about 14 significant bits. So it sums only one stage of one panel at
// a time, and that is then added to the fp32 sums, as DeepGEMM does. The same step undoes the power
// of two by which the stage's weights were multiplied. One consumer's wgmmas cover the other's
// pause.
#pragma once

#include "kernels/sm90/multiply.cuh"
#include "kernels/sm90_fp8/tile.cuh"
#include "ptx/wgmma_fp8.cuh"

namespace nvfp4::sm90_fp8 {

// A lane's two rows of one panel, for one stage. It has four blocks of each: two in either half.
// See sm90::PanelShare for which rows they are.
template <class Tile>
class Fp8Panel {
 public:
  using Stage = typename Tile::WeightStage;
  uint32_t multipliers;  // Of ToFp8.

  __device__ void load_scales(const Stage& stage, RowOffsets at, int panel) {
    const auto load = [&](int row, int half) {
      const uint32_t offset = at.scales ^ scale_word_offset(next(panel, row));
      return ToFloat16::scales(ptx::ld_shared_u16(shared_address(stage.scales[matrix(row)]) +
                                                  offset + half * kStageScaleBytes / 2));
    };
    const __half2 stored[2][2] = {{load(0, 0), load(0, 1)}, {load(1, 0), load(1, 1)}};
    const __half2 upper = __hmax2(stored[0][0], stored[0][1]);
    const __half2 lower = __hmax2(stored[1][0], stored[1][1]);
    __half2 largest = __hmax2(__lows2half2(upper, lower), __highs2half2(upper, lower));
    largest = __hmax2(largest, __shfl_xor_sync(~0u, largest, 1));
    largest = __hmax2(largest, __shfl_xor_sync(~0u, largest, 2));
    const uint32_t bits = multipliers = ToFp8::multipliers(largest);
    const __half2 both = reinterpret_cast<const __half2&>(bits);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scales_[0][half] = __hmul2(stored[0][half], __low2half2(both));
      scales_[1][half] = __hmul2(stored[1][half], __high2half2(both));
    }
  }

  __device__ void load_codes(const Stage& stage, RowOffsets at, int panel, int half) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      codes_[row] = ptx::ld_shared_v4(shared_address(stage.codes[matrix(row)]) +
                                      at.codes_of(half, next(panel, row)));
    }
  }

  // The fragments of two wgmmas. The codes of that block's half must be loaded.
  __device__ void decode(int block, uint4 (&fragments)[2]) const {
    uint2 words[2][2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const __half2 pair = scales_[row][block / 2];
      const uint32_t codes[] = {codes_[row].x, codes_[row].y, codes_[row].z, codes_[row].w};
      const auto table = ToFp8::table(block % 2 ? __high2half2(pair) : __low2half2(pair));
      for (int i = 0; i < 2; ++i) words[i][row] = ToFp8::word(codes[block % 2 * 2 + i], table);
    }
    for (int i = 0; i < 2; ++i)
      fragments[i] = {words[i][0].x, words[i][1].x, words[i][0].y, words[i][1].y};
  }

 private:
  __device__ static int matrix(int row) { return Tile::kProducts == 2 ? row : 0; }
  __device__ static int next(int panel, int row) {
    return Tile::kProducts == 2 ? panel : 2 * panel + row;
  }

  uint4 codes_[2];
  __half2 scales_[2][2];
};

template <class Tile>
class Fp8Multiplier {
 public:
  __device__ Fp8Multiplier(const Cta<Tile>& cta, int warp)
      : shared_(cta.shared),
        consumer_(warp / kWarpgroupWarps),
        slot_free_(ptx::mapa(shared_address(shared_.slot_free), threadIdx.x % kPairCtas)) {}

  // Sets `sums` to the products over one piece, whose weights start at row `column`.
  __device__ void multiply(typename Tile::Sums& sums, uint32_t halves, uint32_t column) {
    constexpr int kLast = Tile::kPanelsEach - 1;
    const uint32_t own = first_column<Tile>();
    const RowOffsets at(own + twist<Tile>(own), Tile::kWidth % kScaleBlockRows ? column : 0);
    auto& ring = shared_.weights;
    Fp8Panel<Tile> panel;
    const auto start_panel = [&](int p) {
      if (p == 0) ring.wait_until_loaded(ring_);
      panel.load_scales(ring.stages[ring_.stage], at, p);
      panel.load_codes(ring.stages[ring_.stage], at, p, 0);
    };

    float partial[Tile::kRows / 2] = {};
    uint32_t multipliers = 0;  // Those that `partial` carries.
    const auto add_partial = [&](float (&to)[Tile::kRows / 2]) {
      ptx::wgmma_wait_group<0>();
      ptx::pin_registers(partial);
      const float divisors[] = {ToFp8::divisor(multipliers, 0), ToFp8::divisor(multipliers, 1)};
#pragma unroll
      for (int i = 0; i < Tile::kRows / 2; ++i)
        to[i] = fmaf(partial[i], divisors[i / 2 % 2], to[i]);
      ptx::pin_registers(to);
    };
#pragma unroll
    for (auto& each : sums) {
      for (float& sum : each) sum = 0;
    }
    start_panel(0);

    const int stages = (halves + 1) / 2;
#pragma unroll 1
    for (int left = stages; left > 0; --left) {
      Slots slots[2] = {slot_, slot_};
      slots[1].advance();
#pragma unroll
      for (int i = 0; i < 4 * Tile::kPanelsEach; ++i) {
        const int p = i / 4, block = i % 4;
        uint4 fragments[2];
        panel.decode(block, fragments);
        if (block == 1) panel.load_codes(ring.stages[ring_.stage], at, p, 1);
        if (block == 0) {
          for (uint4& fragment : fragments) fragment = ptx::pinned(fragment);
          add_partial(sums[p ? p - 1 : kLast]);
          multipliers = panel.multipliers;
          if (p == 0) release_slot_if(left < stages, before(slot_));
        }
        if (p == 0 && block % 2 == 0) wait_for_slot(slots[block / 2]);
        if (block == 0 && (consumer_ == 1 || p > 0 || left < stages)) wait_for_turn();
        multiply_block(partial, fragments, slots[block / 2], block);
        if (block == kTurnBlock) pass_turn();
        if (p == kLast && block == 2) ring.release(ring_);
        if (block == 3 && (p < kLast || left > 1)) start_panel(p < kLast ? p + 1 : 0);
        ptx::wgmma_wait_group<1>();
        if (p == kLast && block == 2) release_slot_if(true, slots[0].stage);
      }
      slot_ = slots[1];
      slot_.advance();
    }
    add_partial(sums[kLast]);
    release_slot_if(true, before(slot_));
    if (consumer_ == 0) wait_for_turn();  // So that the next piece starts as this one did.
  }

 private:
  using Slots = RingCursor<Tile::kSlots>;

  __device__ static int before(Slots at) { return at.stage ? at.stage - 1 : Tile::kSlots - 1; }

  // Left alone, the consumers would keep in step and pause together. So each starts a panel only
  // once the other has issued this block of its own. The trays have the barriers before these two.
  static constexpr int kTurnBlock = 2, kFirstBarrier = 2 * Tile::kConsumers;

  __device__ void wait_for_turn() const {
    ptx::bar_sync(kFirstBarrier + consumer_, 2 * kWarpgroupThreads);
  }

  __device__ void pass_turn() const {
    ptx::bar_arrive(kFirstBarrier + (consumer_ ^ 1), 2 * kWarpgroupThreads);
  }

  __device__ void wait_for_slot(Slots at) const {
    ptx::mbarrier_wait(shared_address(&shared_.slot_loaded[at.stage]), at.phase);
  }

  // One arrival from this warp in each CTA, since both write to the slot.
  __device__ void release_slot_if(bool wanted, int slot) const {
    if (wanted & (threadIdx.x % 32 < kPairCtas)) {
      ptx::mbarrier_arrive_cluster(slot_free_ + slot * sizeof(uint64_t));
    }
  }

  __device__ void multiply_block(float (&partial)[Tile::kRows / 2], const uint4 (&fragments)[2],
                                 Slots at, int block) const {
    constexpr int kWgmmaBytes = 32;
    const uint64_t tokens = ptx::wgmma_descriptor(shared_address(shared_.slots[at.stage])) +
                            block % 2 * 2 * kWgmmaBytes / 16;
    ptx::wgmma_fence();
    block == 0 ? ptx::wgmma_e4m3<false>(partial, fragments[0], tokens)
               : ptx::wgmma_e4m3<true>(partial, fragments[0], tokens);
    ptx::wgmma_e4m3<true>(partial, fragments[1], tokens + kWgmmaBytes / 16);
    ptx::wgmma_commit_group();
  }

  typename Tile::Shared& shared_;
  const int consumer_;
  const uint32_t slot_free_;
  typename Tile::Weights::Cursor ring_;
  Slots slot_;
};

}  // namespace nvfp4::sm90_fp8
