// The two ways in which fp32 sums over parts of K come together. Both add in a fixed order.
#pragma once

#include "kernels/sm90/tile.cuh"
#include "ptx/cluster.cuh"

namespace nvfp4::sm90 {

__device__ inline void add_four(float* sums, float4 more) {
  sums[0] += more.x, sums[1] += more.y, sums[2] += more.z, sums[3] += more.w;
}

// What a consumer leaves in the workspace for its twin in the CTA that ends a shared tile.
//
// The workspace arrives holding anything, and clearing it would cost a launch. So the flag is a
// 64-bit ticket drawn for this launch, which the reader erases in case a graph replays the launch.
// A CTA waits only for those before it in the grid, which have therefore been started.
template <class Tile>
struct Parcel {
  static constexpr int kFours = Tile::kRows / 8;
  float4 fours[Tile::kPanelsEach * kFours][kWarpgroupThreads];
  alignas(128) uint64_t flag;

  __device__ static Parcel& of(const Cta<Tile>& cta, uint32_t workers_back, int consumer) {
    const uint32_t sender = blockIdx.x - workers_back * Tile::kCtas;
    return static_cast<Parcel*>(cta.params.workspace)[sender * Tile::kConsumers + consumer];
  }

  template <class Visit>
  __device__ void for_each(typename Tile::Sums& sums, Visit visit) {
    const uint32_t thread = ptx::fresh_tid() % kWarpgroupThreads;
#pragma unroll
    for (int i = 0; i < Tile::kPanelsEach * kFours; ++i) {
      visit(&sums[i / kFours][i % kFours * 4], &fours[i][thread]);
    }
  }

  __device__ static void send(const Cta<Tile>& cta, typename Tile::Sums& sums, int consumer) {
    of(cta, 0, consumer).for_each(sums, [](float* s, float4* to) {
      __stcg(to, {s[0], s[1], s[2], s[3]});
    });
    ptx::mbarrier_arrive(shared_address(&cta.shared.sums_sent[consumer]));
  }

  __device__ static void collect(const Cta<Tile>& cta, typename Tile::Sums& sums, int consumer) {
    const int senders = cta.params.schedule.senders(cta.worker);
    ptx::mbarrier_wait(shared_address(&cta.shared.sums_arrived[consumer]), 0);
#pragma unroll(kFours <= 4 ? 2 : 1)
    for (int back = 1; back <= senders; ++back) {
      of(cta, back, consumer).for_each(sums, [](float* s, float4* from) {
        add_four(s, __ldcg(from));
      });
    }
  }

  // The flags, whose fences and polls would stall a consumer, are left to a warp that has finished.
  __device__ static void signal(const Cta<Tile>& cta) {
    const Schedule& schedule = cta.params.schedule;
    const uint32_t lane = threadIdx.x % 32, senders = schedule.senders(cta.worker);
#pragma unroll 1
    for (int consumer = 0; consumer < Tile::kConsumers && schedule.sends(cta.worker); ++consumer) {
      ptx::mbarrier_wait(shared_address(&cta.shared.sums_sent[consumer]), 0);
      if (lane == 0) ptx::st_release_gpu(&of(cta, 0, consumer).flag, cta.params.ticket);
    }
#pragma unroll 1
    for (int consumer = 0; consumer < Tile::kConsumers && senders > 0; ++consumer) {
      if (lane < senders) {
        uint64_t* flag = &of(cta, lane + 1, consumer).flag;
        while (ptx::ld_acquire_gpu(flag) != cta.params.ticket) continue;
        *flag = 0;
      }
      __syncwarp();
      if (lane == 0) ptx::mbarrier_arrive(shared_address(&cta.shared.sums_arrived[consumer]));
    }
  }
};

// Where a pair splits K, each CTA sends the second half of its rows to the other's ring of weights.
template <class Tile>
__device__ void swap_halves(const Cta<Tile>& cta, typename Tile::Sums& sums, uint32_t halves,
                            int warp) {
  constexpr int kFours = Tile::kOutputRows / 8, kFreeStages = Tile::kStages - 1;
  using Inbox = float4[kFours][kWarpgroupThreads];
  static_assert(ceil_div(Tile::kPanels, kFreeStages) * sizeof(Inbox) <=
                sizeof(typename Tile::WeightStage));

  // The peer's consumers may still be reading its last stage, but no earlier one.
  const uint32_t consumer = warp / kWarpgroupWarps, thread = threadIdx.x % kWarpgroupThreads;
  const auto inbox = [&](int p, int four) -> float4& {
    const uint32_t panel = consumer * Tile::kPanelsEach + p;
    auto& stage =
        cta.shared.weights.stages[((halves + 1) / 2 + panel % kFreeStages) % Tile::kStages];
    return reinterpret_cast<Inbox*>(&stage)[panel / kFreeStages][four][thread];
  };
  const uint32_t arrived = shared_address(&cta.shared.sums_arrived[consumer]), peer = cta.rank ^ 1;
  if (thread == 0) ptx::mbarrier_arrive_expect_tx(arrived, Tile::kPanelsEach * sizeof(Inbox));
  ptx::mbarrier_wait(shared_address(cta.shared.peer_has_room), 0);
#pragma unroll
  for (int p = 0; p < Tile::kPanelsEach; ++p) {
    const uint32_t to = ptx::mapa(shared_address(&inbox(p, 0)), peer);
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      const float* s = &sums[p][4 * (kFours + i)];
      ptx::st_async_v4(to + i * sizeof(Inbox) / kFours, {s[0], s[1], s[2], s[3]},
                       ptx::mapa(arrived, peer));
    }
  }
  ptx::mbarrier_wait(arrived, 0);
#pragma unroll
  for (int i = 0; i < Tile::kPanelsEach * kFours; ++i) {
    add_four(&sums[i / kFours][i % kFours * 4], inbox(i / kFours, i % kFours));
  }
}

}  // namespace nvfp4::sm90
