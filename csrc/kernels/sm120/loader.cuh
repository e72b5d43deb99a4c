// The loader: keeps the ring of stages full, from one tile into the next.
#pragma once

#include "kernels/sm120/tile.cuh"
#include "ptx/cluster.cuh"
#include "ptx/fragments.cuh"
#include "ptx/mbarrier.cuh"

namespace nvfp4::sm120 {

using ptx::shared_address;

// Scales travel as 8-byte elements, since a box may be only 256 elements wide.
inline constexpr int kStageScaleElements = kStageScaleBytes / 8;

template <int kRows>
__device__ void load(OperandStage<kRows>& to, const OperandMaps& maps, uint32_t k, uint32_t row,
                     uint32_t scale_row, uint32_t batch, uint32_t barrier) {
  ptx::tma_load_cta(shared_address(to.codes), maps.codes, {k * kStageRowBytes, row, batch},
                    barrier);
  ptx::tma_load_cta(shared_address(to.scales), maps.scales,
                    {k * kStageScaleElements, scale_row / kScaleBlockRows, batch}, barrier);
}

template <class Tile>
__device__ void run_loader(const typename Tile::Params& p, typename Tile::Shared& shared) {
  RingCursor<Tile::kStages> ring;
  for (uint32_t index = blockIdx.x, tiles = p.order.size(); index < tiles; index += gridDim.x) {
    const Place tile = p.order.locate(index);
#pragma unroll 1
    for (uint32_t k = 0; k < p.stages; ++k, ring.advance()) {
      auto& stage = shared.stages[ring.stage];
      const uint32_t loaded = shared_address(&shared.loaded[ring.stage]);
      ptx::mbarrier_wait(shared_address(&shared.free[ring.stage]), ring.phase ^ 1);
      __syncwarp();
      if (!ptx::elect_sync()) continue;
      ptx::mbarrier_arrive_expect_tx(loaded, sizeof stage);
      for (int side : {0, 1}) {
        const uint32_t row = tile.column + side * Tile::kSecondSide;
        load(stage.sides[side], p.sides[side], k, row, row, tile.batch, loaded);
      }
      load(stage.tokens, p.tokens, k, tile.row, p.scale_row(index, tile),
           Tile::kRouted ? 0 : tile.batch, loaded);
    }
  }
}

}  // namespace nvfp4::sm120
