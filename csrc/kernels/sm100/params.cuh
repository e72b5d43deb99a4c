// What every role of the Blackwell kernel is given.
#pragma once

#include "host/tensor_map.h"
#include "kernels/sm100/schedule.cuh"
#include "ptx/cluster.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/memory.cuh"
#include "ptx/tcgen05_pair.cuh"

namespace nvfp4::sm100 {

using ptx::shared_address;

template <class Tile>
struct Params {
  CUtensorMap a[Tile::kGathers ? 2 : 1];  // The second is for leftover rows.
  CUtensorMap b1, b2, sfa, sfb1, sfb2, c;
  TileOrder<Tile> order;
  int stages;  // Along K. The last is padded with zeros.
  ptx::CachePolicy weight_policy;
  int m, n;
  typename Tile::Op::Epilogue::Params epilogue;
};

inline constexpr int kLeader = 0;
inline constexpr auto kActivationPolicy = ptx::CachePolicy::kEvictNormal;

__device__ inline void wait(uint64_t& barrier, uint32_t parity) {
  ptx::mbarrier_wait_cluster(shared_address(&barrier), parity);
}

}  // namespace nvfp4::sm100
