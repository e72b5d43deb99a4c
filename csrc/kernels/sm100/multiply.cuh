// The multiplier: issues a pair's scale copies and MMAs.
#pragma once

#include "kernels/sm100/params.cuh"
#include "ptx/tcgen05_descriptors.cuh"

namespace nvfp4::sm100 {

// All that a tile's MMAs need of its place: the scale columns before its rows in their block.
__device__ inline int mma_setting(Place place) {
  return place.column % kScaleBlockRows / kRowsPerScaleColumn;
}

// Issues one stage's scale copies and MMAs. Each copy stands just before the first MMA to need it.
template <class Tile, class Products>
__device__ void multiply_stage(typename Tile::Shared& shared, RingCursor<Tile::kStages> at,
                               uint32_t tmem, int sfb_skip, bool accumulate) {
  using ptx::Collector, ptx::MatrixDescriptor;
  constexpr bool kGate = Products::kGate, kUp = Products::kUp;
  constexpr uint32_t kShape = ptx::nvfp4_instruction_descriptor(kMmaRows, Tile::kColumns);
  constexpr int kUpSkip = Tile::kUpOffset % kScaleBlockRows / kRowsPerScaleColumn;
  // Gathered scales lie by groups of 8 lines and then by steps, not the other way round.
  constexpr int kSfaGroup = Tile::kGathers ? 512 : 128, kSfaStep = Tile::kGathers ? 128 : 512;

  const int index = at.stage;
  const auto& stage = shared.stages[index];
  const auto a = MatrixDescriptor::swizzled_rows(shared_address(stage.a));
  const auto b1 = MatrixDescriptor::swizzled_rows(shared_address(stage.b1));
  const auto b2 = MatrixDescriptor::swizzled_rows(shared_address(stage.b2));
  const auto sfa = MatrixDescriptor::plain_rows(shared_address(stage.sfa), kSfaGroup);
  const auto sfb1 = MatrixDescriptor::plain_rows(shared_address(stage.sfb1));
  const auto sfb2 = MatrixDescriptor::plain_rows(shared_address(stage.sfb2));
  const uint32_t stage_scales = tmem + Tile::kScalesColumn + index * Tile::kStageScaleColumns;

#pragma unroll
  for (int i = 0; i < kStepsPerStage; ++i) {
    const uint32_t codes = i * (kStageRowBytes / kStepsPerStage);
    const uint32_t scales = i * kScaleBlockBytes;
    const uint32_t sfa_tmem = stage_scales + i * kScaleBlockColumns;
    const uint32_t sfb1_tmem = sfa_tmem + Tile::kOperandScaleColumns;
    const uint32_t sfb2_tmem = sfb1_tmem + Tile::kOperandScaleColumns;
    const bool add = accumulate || i > 0;

    if (kGate) ptx::tcgen05_cp_32x128b(sfa_tmem, sfa.at(i * kSfaStep));
    if (kGate) ptx::tcgen05_cp_32x128b(sfb1_tmem, sfb1.at(scales));
    if (kUp) ptx::tcgen05_cp_32x128b(sfb2_tmem, sfb2.at(scales));
    // Where both products run together, the second takes A from the collector.
    if (kGate) {
      ptx::tcgen05_mma<kUp ? Collector::kFill : Collector::kNone>(
          tmem + Tile::kGateColumn, a.at(codes), b1.at(codes), kShape, sfa_tmem,
          sfb1_tmem + sfb_skip, add);
    }
    if (kUp) {
      ptx::tcgen05_mma<kGate ? Collector::kLastUse : Collector::kNone>(
          tmem + Tile::kUpColumn, a.at(codes), b2.at(codes), kShape, sfa_tmem,
          sfb2_tmem + sfb_skip + kUpSkip, add);
    }
  }
}

template <class Tile, class Where>
__device__ void run_multiplier(const Params<Tile>& p, typename Tile::Shared& shared, uint32_t tmem,
                               Where first) {
  const auto commit = [](uint64_t& barrier) { ptx::tcgen05_commit(shared_address(&barrier)); };
  RingCursor<Tile::kStages> ring;
  p.order.for_each(first, [&](Where place, uint32_t round) {
    const auto setting = mma_setting(place);
    wait(shared.sums_free, round % 2);
    walk_k<Tile>(0, p.stages, ring, [&](auto products, int k, auto at) {
      using P = decltype(products);
      if (P::kGate) wait(shared.gate_loaded[at.stage], at.phase);
      if (P::kUp) wait(shared.up_loaded[at.stage], at.phase);
      ptx::tcgen05_fence_after_thread_sync();
      if (ptx::elect_sync()) {
        multiply_stage<Tile, P>(shared, at, tmem, setting, /*accumulate=*/k > 0);
        if ((P::kGate != P::kUp || Tile::kLead == 0) && k == p.stages - 1) {
          commit(P::kGate ? shared.gate_done : shared.up_done);
        }
        if (P::kUp) commit(shared.stage_free[at.stage]);
      }
    });
  });
}

}  // namespace nvfp4::sm100
