// A consumer's main loop. While the tensor cores work on one panel's step, the next is decoded.
#pragma once

#include "kernels/sm90/tile.cuh"
#include "ptx/cluster.cuh"
#include "ptx/wgmma.cuh"

namespace nvfp4::sm90 {

// The first of a consumer thread's kOwnColumns columns in its CTA's tile.
template <class Tile>
__device__ int first_column() {
  const uint32_t thread = ptx::fresh_tid() - kWarpgroupThreads;
  return thread / 32 * 8 * Tile::kOwnColumns + quad_row<Tile::kOwnColumns>(thread % 32 / 4);
}

// It holds them in an order of its own: the jth is that column plus (j ^ twist). Rows 8 apart have
// their scales in the same banks, and this keeps them from being read together.
template <class Tile>
__device__ uint32_t twist(uint32_t column) {
  return Tile::kRows <= 128 ? column / 8 % Tile::kOwnColumns : 0;
}

// A lane's two rows of one panel. A fragment's row g comes from B1 and its row g + 8 from B2, so a
// column's gate and up values meet in one thread. With one product, they are neighbours in B1.
template <class Tile>
struct PanelShare {
  typename Tile::TokenFeed::WeightShare first, second;

  __device__ void load(typename Tile::Shared& shared, int stage, int half, RowOffsets at,
                       int panel) {
    constexpr bool kTwo = Tile::kProducts == 2;
    first.load(shared, stage, half, at, 0, kTwo ? panel : 2 * panel);
    second.load(shared, stage, half, at, kTwo, kTwo ? panel : 2 * panel + 1);
  }

  __device__ void fold() { first.fold(), second.fold(); }

  __device__ void decode(int step, uint4 (&fragments)[4]) const {
#pragma unroll
    for (int word = 0; word < 2; ++word) {
      const uint4 g = first.decode(step, word), u = second.decode(step, word);
      fragments[2 * word] = {g.x, u.x, g.y, u.y};
      fragments[2 * word + 1] = {g.z, u.z, g.w, u.w};
    }
  }
};

template <class Tile>
class Multiplier {
 public:
  __device__ Multiplier(const Cta<Tile>& cta, int warp)
      : cta_(cta),
        shared_(cta.shared),
        consumer_(warp / 4u),
        consumed_(shared_address(shared_.slot_consumed)) {
    if constexpr (Tile::kSharesA) consumed_ = ptx::mapa(consumed_, threadIdx.x % kPairCtas);
  }

  // Sets `sums` to the products over one piece, whose weights start at row `column`.
  __device__ void multiply(typename Tile::Sums& sums, uint32_t halves, uint32_t column) {
    const uint32_t own = first_column<Tile>();
    const RowOffsets at(own + twist<Tile>(own), Tile::kWidth % kScaleBlockRows ? column : 0);
    auto& ring = shared_.weights;
    PanelShare<Tile> panels[Tile::kPanelsEach];
#pragma unroll
    for (auto& panel : sums) {
      for (float& sum : panel) sum = 0;
      ptx::pin_registers(panel);
    }
    WeightShare::wait(shared_, ring_, 0);
#pragma unroll
    for (int p = 0; p < Tile::kPanelsEach; ++p) panels[p].load(shared_, ring_.stage, 0, at, p);

    const bool whole = walk_halves(halves, [&](int half, int left) {
      const bool folded = left < 0 && cta_.folds(halves);
      if constexpr (Tile::kFolds) {
        for (int p = 0; folded && p < Tile::kPanelsEach; ++p) panels[p].fold();
      }
#pragma unroll
      for (int step = 2 * half; step < 2 * half + 2; ++step) {
        if (step == 1 && folded) {
          wait_for_slot(step);  // It must be written before it is released.
          break;
        }
#pragma unroll
        for (int p = 0; p < Tile::kPanelsEach; ++p) {
          // Where the wait stands only changes how ptxas interleaves the rest. This was fastest.
          const bool waits_first = Tile::kSharesA && Tile::kPanelsEach == 2 && step % 2;
          if (p == 0 && waits_first) wait_for_slot(step);
          uint4 fragments[4];
          panels[p].decode(step, fragments);
          if (step % 2 && p == 0) WeightShare::wait(shared_, ring_, step == 1);
          if (step % 2) panels[p].load(shared_, ring_.stage, step == 1, at, p);
          if (p == 0 && !waits_first) wait_for_slot(step);
          multiply_step(sums[p], fragments, step);
          ptx::wgmma_wait_group<1>();
          // The step before, if there is one, is now complete.
          const bool any_before = step > 0 || left + 2 < int(halves);
          if (p == 0) release_slot_if(any_before, (step + 3) % kStepsPerStage);
        }
        // A turn is a stage long. Where the last may be folded, it starts in the stage before.
        const bool early = Tile::kFolds && (left == 1 || (left < 0 && halves > 1));
        if (early ? step == 2 : step == 0 && left <= 0) wait_for_turn();
        // Step 3 reads the last stage again, which is cheaper than a branch.
        if (step == 2) ring.release(ring_, left != 0);
      }
      phases_.of_half[half] ^= 1;
    });
    pass_turn();
    ptx::wgmma_wait_group<0>();
    release_slot_if(cta_.folds(halves), 0);
    release_slot_if(true, whole ? 3 : 1);
    ring.release(ring_);
#pragma unroll
    for (auto& panel : sums) ptx::pin_registers(panel);
  }

 private:
  using WeightShare = typename Tile::TokenFeed::WeightShare;

  __device__ void wait_for_slot(int step) const {
    ptx::mbarrier_wait(shared_address(&shared_.slot_ready[step]), phases_.of_half[step / 2]);
  }

  // Starts one panel's four wgmmas for a step.
  __device__ void multiply_step(float (&sums)[Tile::kRows / 2], const uint4 (&fragments)[4],
                                int step) const {
    const uint64_t slot = ptx::wgmma_descriptor(shared_address(shared_.slots)) +
                          step * sizeof(typename Tile::Slot) / 16;
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      ptx::wgmma<typename Tile::Decode::Element>(sums, fragments[i],
                                                 slot + i * Tile::kSlotRowBytes / 4 / 16);
    }
    ptx::wgmma_commit_group();
  }

  // One arrival from this warp in each CTA that writes to the slot.
  __device__ void release_slot_if(bool wanted, int step) const {
    if (!(wanted & signals_)) return;
    const uint32_t barrier = consumed_ + step * sizeof(uint64_t);
    Tile::kSharesA ? ptx::mbarrier_arrive_cluster(barrier) : ptx::mbarrier_arrive(barrier);
  }

  // Consumers take turns at a piece's last stage, so that one is finishing while the next
  // multiplies. Consumer i's turn is named barrier i.
  __device__ void wait_for_turn() const {
    if (kTakesTurns && consumer_ > 0) ptx::bar_sync(consumer_, 2 * kWarpgroupThreads);
  }

  __device__ void pass_turn() const {
    const int next = consumer_ + 1;
    if (kTakesTurns && next < Tile::kConsumers) ptx::bar_arrive(next, 2 * kWarpgroupThreads);
  }

  static constexpr bool kTakesTurns = Tile::kSplitsK || Tile::kHasTrays;

  const Cta<Tile>& cta_;
  typename Tile::Shared& shared_;
  const int consumer_;
  const bool signals_ = threadIdx.x % 32 < (Tile::kSharesA ? kPairCtas : 1);
  uint32_t consumed_;
  typename Tile::Weights::Cursor ring_;
  SlotPhases phases_;
};

}  // namespace nvfp4::sm90
