// The Blackwell kernel without its MMAs. Warp 0 loads, warp 1 frees each stage as soon as it has
// landed, and after the last one the other eight take the SiLU that is left and store.
#pragma once

#include "ptx/mbarrier.cuh"
#include "tails.cuh"

namespace nvfp4::proxy {

template <class Tiling>
struct Shared {
  static constexpr int kStages = Tiling::Tile::kStages;
  typename Tiling::Stage stages[kStages];
  uint8_t staging[sm100::kEpilogueWarps][Tiling::Tile::kStrips * sm100::kStripBytes];
  uint64_t loaded[kStages], free[kStages], done;
};

// The last kLateStrips of a warp's strips still need their SiLU when the last stage lands.
template <class Tail, int kLateStrips, class Tiling>
__device__ void run_tail(const Warp<Tiling>& warp, uint32_t done) {
  constexpr int kStrips = Tiling::kColumns / 32;
  float sums[kStrips][16];
  for (int i = 0; i < kStrips * 16; ++i) {
    sums[i / 16][i % 16] = warp.p.one * (1 + i + warp.lane);
    asm volatile("" : "+f"(sums[i / 16][i % 16]));
  }
  ptx::mbarrier_wait(done, 0);
  __syncwarp();

  const Silu silu({}, 1.0f, 0);
#pragma unroll
  for (int s = 0; s < kStrips; ++s) {
    // Like the kernel's own branch, this keeps each strip's arithmetic after the store before it.
    if (warp.p.n <= s || (Tiling::kGathersRows && warp.half && s % 2)) continue;
    uint4 outputs[2];
#pragma unroll
    for (int i = 0; i < 16; i += 2) {
      float x = sums[s][i], y = sums[s][i + 1];
      asm volatile("" : "+f"(x), "+f"(y));
      if (s >= kStrips - kLateStrips) silu.early(x, y, {}, {});
      reinterpret_cast<uint32_t*>(outputs)[i / 2] = silu.pack(x * warp.p.one, y * warp.p.one);
    }
    Tail::store(warp, s, outputs);
  }
}

template <class Tiling, class Tail, int kLateStrips>
__global__ void __cluster_dims__(kPairCtas) __launch_bounds__(sm100::kThreads, 1)
    proxy_kernel(const __grid_constant__ Params p) {
  using ptx::shared_address;
  constexpr int kStages = Shared<Tiling>::kStages;
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<Tiling>*>(shared_bytes);
  const uint32_t warp = ptx::warp_index(), lane = threadIdx.x % 32, pair = blockIdx.x / kPairCtas;
  const Cta cta{pair % Tiling::kTilesDown, pair / Tiling::kTilesDown, blockIdx.x % kPairCtas};

  if (warp == sm100::kMmaWarp && ptx::elect_sync()) {
    for (uint64_t& barrier : shared.loaded) ptx::mbarrier_init(shared_address(&barrier), 1);
    for (uint64_t& barrier : shared.free) ptx::mbarrier_init(shared_address(&barrier), kPairCtas);
    ptx::mbarrier_init(shared_address(&shared.done), 1);
    ptx::fence_mbarrier_init();
  }
  if (warp == sm100::kFirstEpilogueWarp && ptx::elect_sync()) ptx::prefetch_tensormap(p.c);
  __syncwarp();
  ptx::cluster_arrive_relaxed();
  ptx::cluster_wait();

  if (warp < sm100::kFirstEpilogueWarp) {
    RingCursor<kStages> ring;
#pragma unroll 1
    for (int k = 0; k < p.stages; ++k, ring.advance()) {
      const uint32_t loaded = shared_address(&shared.loaded[ring.stage]);
      const uint32_t free = shared_address(&shared.free[ring.stage]);
      if (warp == sm100::kLoadWarp) {
        ptx::mbarrier_wait(free, ring.phase ^ 1);
        if (ptx::elect_sync()) {
          Tiling::load(p, shared_address(&shared.stages[ring.stage]), loaded, k, cta);
          ptx::mbarrier_arrive_expect_tx(loaded, Tiling::kStageBytes);
        }
      } else {
        ptx::mbarrier_wait(loaded, ring.phase);
        if (lane < kPairCtas && k + kStages < p.stages) {
          ptx::mbarrier_arrive_cluster(ptx::mapa(free, lane));
        }
      }
    }
    if (warp == sm100::kMmaWarp && lane == 0) ptx::mbarrier_arrive(shared_address(&shared.done));
  } else {
    const uint32_t index = warp - sm100::kFirstEpilogueWarp;
    run_tail<Tail, kLateStrips>(
        Warp<Tiling>{p, cta, warp % 4, index / 4, lane, shared_address(shared.staging[index])},
        shared_address(&shared.done));
  }

  __syncwarp();
  ptx::cluster_arrive_relaxed();
  ptx::cluster_wait();
  ptx::bulk_commit_group();
  ptx::bulk_wait_group_read();
}

}  // namespace nvfp4::proxy
