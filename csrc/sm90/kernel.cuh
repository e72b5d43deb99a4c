// The Hopper kernel. Its tensor cores have no FP4, so both operands are decoded to fp16 on the way.
//
// It computes the transposed product, because wgmma takes only its first operand from registers:
// the weights are decoded there and go no further, and A is decoded into shared memory. A stage is
// 256 of K, packed; a step is 64 of K, and has a slot for its decoded A.
//
//   warpgroup 0   couriers, one thread for each slot: fences, copies to the peer, TMA
//   warpgroup 1   the decoder: A, from stages into slots
//   the others    consumers: decode B1 and B2, multiply them by the slots, finish the output
//
//   barrier            who arrives                   who waits    what is then safe
//   a_loaded           TMA's bytes                   the decoder  reading the stage's A
//   b_loaded           TMA's bytes                   consumers    reading the stage's weights
//   slot_written       the decoder's warps           its courier  publishing the slot; for slot 2,
//                                                                 reloading the stage before
//   slot_ready         its courier, the peer's copy  consumers    multiplying by the slot
//   slot_consumed      the warps of all consumers    the decoder  refilling the slot, here and in
//                      that use these rows                        a peer that shares A
//   peer_has_room      the peer's courier            consumers    sending sums to the peer
//   peer_sums_arrived  the peer's bytes              a consumer   adding them
#pragma once

#include "ptx/wgmma.cuh"
#include "sm90/feed.cuh"
#include "sm90/output.cuh"

namespace nvfp4::sm90 {

// A lane's rows of one panel. A fragment's row g comes from B1 and its row g + 8 from B2, so a
// column's gate and up values meet in one thread.
struct WeightReader {
  RowReader gate, up;

  template <class Stage>
  __device__ void load(int step, const Stage& stage) {
    gate.load(step, shared_address(stage.b[0]), shared_address(stage.sfb[0]));
    up.load(step, shared_address(stage.b[1]), shared_address(stage.sfb[1]));
  }

  __device__ void decode(int step, uint4 (&fragments)[4]) const {
#pragma unroll
    for (int word = 0; word < 2; ++word) {
      const uint4 g = gate.decode(step, word), u = up.decode(step, word);
      fragments[2 * word] = {g.x, u.x, g.y, u.y};
      fragments[2 * word + 1] = {g.z, u.z, g.w, u.w};
    }
  }
};

// Starts one panel's four wgmmas for a step, and waits for the four before them.
template <int kSums>
__device__ void multiply_step(float (&sums)[kSums], const uint4 (&fragments)[4], uint64_t slot) {
  constexpr int kWgmmaRowBytes = 16 * sizeof(half);
  ptx::wgmma_fence();
#pragma unroll
  for (int i = 0; i < 4; ++i) ptx::wgmma(sums, fragments[i], slot + i * kWgmmaRowBytes / 16);
  ptx::wgmma_commit_group();
  ptx::wgmma_wait_group<1>();
}

// Releases a slot with one arrival from this warp in each CTA that writes to it.
template <class Tile>
class SlotReleaser {
 public:
  __device__ SlotReleaser(typename Tile::Shared& shared, const Work& work)
      : barriers_(shared_address(shared.slot_consumed)),
        arrives_(threadIdx.x % 32 < (Tile::kSplitsK ? 1 : kPairCtas)) {
    if constexpr (!Tile::kSplitsK) barriers_ = ptx::mapa(barriers_, work.rank ^ threadIdx.x % 2);
  }

  __device__ void release_if(bool wanted, int step) const {
    if (!(arrives_ & wanted)) return;
    const uint32_t barrier = barriers_ + step * sizeof(uint64_t);
    Tile::kSplitsK ? ptx::mbarrier_arrive(barrier) : ptx::mbarrier_arrive_cluster(barrier);
  }

 private:
  uint32_t barriers_;
  bool arrives_;
};

// The main loop. While the tensor cores work on one panel's step, the next one is decoded and the
// one after that is read.
template <class Tile>
__device__ void multiply(PanelSums<Tile> (&sums)[Tile::kPanelsEach],
                         const Params<typename Tile::Op>& params, typename Tile::Shared& shared,
                         const Work& work, int consumer) {
  constexpr int kLastStep = kStepsPerStage - 1;
  const uint64_t first_slot = ptx::wgmma_descriptor(shared_address(shared.slots));
  const SlotReleaser<Tile> slots(shared, work);
  RingCursor<Tile::kStages> ring;
  WeightReader weights[Tile::kPanelsEach];
#pragma unroll
  for (int p = 0; p < Tile::kPanelsEach; ++p) {
    const int panel = consumer * Tile::kPanelsEach + p;
    const RowReader row(panel * kPanelColumns + threadIdx.x % kWarpgroupThreads / 4, work.column);
    weights[p] = {row, row};
  }
  ptx::mbarrier_wait(shared_address(&shared.b_loaded[0]), 0);
#pragma unroll
  for (WeightReader& reader : weights) reader.load(0, shared.stages[0]);

  int index = 0;
  do {
    const bool last = index == params.stages - 1;
#pragma unroll
    for (int step = 0; step < kStepsPerStage; ++step) {
#pragma unroll
      for (int p = 0; p < Tile::kPanelsEach; ++p) {
        uint4 fragments[4];
        weights[p].decode(step, fragments);
        if (step == kLastStep && p == 0) {
          if (!last) ring.advance();  // Reading the last stage again is cheaper than a branch.
          ptx::mbarrier_wait(shared_address(&shared.b_loaded[ring.stage]), ring.phase);
        }
        weights[p].load((step + 1) % kStepsPerStage, shared.stages[ring.stage]);

        if (p == 0) ptx::mbarrier_wait(shared_address(&shared.slot_ready[step]), index % 2);
        multiply_step(sums[p], fragments, first_slot + step * sizeof(typename Tile::Slot) / 16);
        // The step before is now complete. Nobody waits for the last stage's slots.
        if (p == 0 && step == 0) slots.release_if(index > 0, kLastStep);
        if (p == 0 && step > 0) slots.release_if(!last, step - 1);
      }
      // Consumers take turns at the last stage, so one's sums travel while the next multiplies.
      if (Tile::kSplitsK && last) {
        if (step == 0 && consumer > 0) {
          ptx::bar_sync(kFirstTurnBarrier + consumer, 2 * kWarpgroupThreads);
        }
        if (step == kLastStep && consumer + 1 < Tile::kConsumers) {
          ptx::bar_arrive(kFirstTurnBarrier + consumer + 1, 2 * kWarpgroupThreads);
        }
      }
    }
  } while (++index < params.stages);
  ptx::wgmma_wait_group<0>();
}

template <class Tile>
__device__ void run_consumer(const Params<typename Tile::Op>& params, typename Tile::Shared& shared,
                             const Work& work, int consumer) {
  const typename Tile::Op::Epilogue epilogue(params.epilogue, Nvfp4::kSumScale, 0);
  const auto output = [&](int p) {
    return PanelOutput<Tile>(params, shared, consumer * Tile::kPanelsEach + p);
  };
  PanelSums<Tile> sums[Tile::kPanelsEach] = {};
#pragma unroll
  for (auto& panel : sums) ptx::pin_registers(panel);
  multiply<Tile>(sums, params, shared, work, consumer);
#pragma unroll
  for (auto& panel : sums) ptx::pin_registers(panel);

  if constexpr (Tile::kSplitsK) {
    ptx::mbarrier_wait(shared_address(shared.peer_has_room), 0);
#pragma unroll
    for (int p = 0; p < Tile::kPanelsEach; ++p) output(p).send_half(sums[p], work.rank ^ 1);
  } else {
    ptx::cluster_arrive_relaxed();  // Every copy from the peer is in.
  }
#pragma unroll
  for (int p = 0; p < Tile::kPanelsEach; ++p) {
    if constexpr (Tile::kSplitsK) output(p).add_peers_half(sums[p]);
    output(p).store(sums[p], epilogue, params, work);
  }
  // Shared memory must outlive the copies that read it.
  if constexpr (!Tile::kSplitsK) ptx::cluster_wait();
  ptx::bulk_wait_group_read();
}

template <int kCount>
__device__ void init_barriers(uint64_t (&barriers)[kCount], int arrivals) {
#pragma unroll
  for (uint64_t& barrier : barriers) ptx::mbarrier_init(shared_address(&barrier), arrivals);
}

// Three warps share the set-up, so that little stands before the first load.
template <class Tile>
__device__ void set_up(const Params<typename Tile::Op>& params, typename Tile::Shared& shared,
                       int warp) {
  if (warp == 0) {
    init_barriers(shared.a_loaded, 1);
    init_barriers(shared.b_loaded, 1);
    ptx::fence_mbarrier_init();
  } else if (warp == 1) {
    for (const CUtensorMap* map : {&params.a, &params.sfa, &params.b[0], &params.sfb[0],
                                   &params.b[1], &params.sfb[1], &params.c}) {
      ptx::prefetch_tensormap(*map);
    }
  } else if (warp == 2) {
    constexpr int kReaders = Tile::kConsumers * (Tile::kSplitsK ? 1 : kPairCtas);
    init_barriers(shared.slot_written, kWarpgroupWarps);
    init_barriers(shared.slot_ready, 1);
    init_barriers(shared.slot_consumed, kReaders * kWarpgroupWarps);
    init_barriers(shared.peer_has_room, 1);
    init_barriers(shared.peer_sums_arrived, 1);
    ptx::fence_mbarrier_init();
  }
}

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, 1)
    dual_gemm_kernel(const __grid_constant__ Params<typename Tile::Op> params) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<typename Tile::Shared*>(shared_bytes);
  const int warp = ptx::warp_index(), warpgroup = warp / kWarpgroupWarps;

  if (ptx::elect_sync()) set_up<Tile>(params, shared, warp);
  const Work work = find_work<Tile>(params);
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  if (warp == 0 && ptx::elect_sync()) load_stage<Tile>(params, shared, work, 0);
  __syncthreads();
  ptx::cluster_arrive_relaxed();
  ptx::cluster_wait();

  if (warpgroup == 0) {
    ptx::setmaxnreg_dec<Tile::kCourierRegisters>();
    if (ptx::elect_sync()) run_courier<Tile>(params, shared, work, warp);
  } else if (warpgroup == 1) {
    ptx::setmaxnreg_dec<Tile::kDecoderRegisters>();
    run_decoder<Tile>(params, shared, work, warp % kWarpgroupWarps);
  } else {
    ptx::setmaxnreg_inc<Tile::kConsumerRegisters>();
    run_consumer<Tile>(params, shared, work, warpgroup - 2);
  }
}

}  // namespace nvfp4::sm90
