// How operands reach the ring.
//
// Memory serves requests in no useful order, so more in flight only delay the first. A CTA that
// starts late would also wait behind all that the others have asked for. So the ring is short, and
// on its first lap the loads stay only `lead` stages ahead of what has arrived.
#pragma once

#include "host/tensor_map.h"
#include "kernels/sm90_few/tile.cuh"
#include "ptx/prefetch.cuh"

namespace nvfp4::sm90_few {

// A stage of a panel is one box of codes and one of scales for each product.
template <class Tile>
struct Boxes {
  static constexpr int kStripScaleElements = 2 * Tile::kStripColumns;  // Of 8 bytes.

  // Its axes are K, the row within a quarter of a block, and the quarter.
  static CUtensorMap codes_map(const Problem& p, const Operand& b) {
    return encode_tensor_map(b.data, CU_TENSOR_MAP_DATA_TYPE_UINT8, 1, {p.k / 2, 32, p.n / 32},
                             {b.row_stride_bytes, 32 * b.row_stride_bytes},
                             {kStageRowBytes, Tile::kStripColumns, kWarpgroupWarps},
                             CU_TENSOR_MAP_SWIZZLE_128B);
  }
  __device__ static ptx::Box codes(u32 panel, u32 stage) {
    return {stage * kStageRowBytes, panel % Tile::kBlockPanels * Tile::kStripColumns,
            panel / Tile::kBlockPanels * kWarpgroupWarps};
  }

  // Its axes are the place within a block, the step of K, and the block of rows.
  static CUtensorMap scales_map(const Problem& p, const Operand& b) {
    const int64_t steps = p.k / kScaleBlockK;
    return encode_tensor_map(b.scales, CU_TENSOR_MAP_DATA_TYPE_INT64, 8,
                             {kScaleBlockBytes / 8, steps, ceil_div(p.n, kScaleBlockRows)},
                             {kScaleBlockBytes, steps * kScaleBlockBytes},
                             {kStripScaleElements, kStepsPerStage}, CU_TENSOR_MAP_SWIZZLE_NONE);
  }
  __device__ static ptx::Box scales(u32 panel, u32 stage) {
    return {panel % Tile::kBlockPanels * kStripScaleElements, stage * kStepsPerStage,
            panel / Tile::kBlockPanels};
  }

  // Its axes are the place within a step, the token, and the step.
  static CUtensorMap tokens_map(const Problem& p) {
    return encode_tensor_map(
        p.a.data, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, {kScaleBlockK, p.m, p.k / kScaleBlockK},
        {p.a.row_stride_bytes, Tile::kTokenRowBytes}, {kScaleBlockK, Tile::kRows, kStepsPerStage},
        CU_TENSOR_MAP_SWIZZLE_128B);
  }
};

template <class Tile>
__device__ void prefetch_maps(const Params<Tile>& p) {
  for (const CUtensorMap& map : p.codes) ptx::prefetch_tensormap(map);
  if constexpr (Tile::kTokensByTma) ptx::prefetch_tensormap(p.tokens);
  for (const CUtensorMap& map : p.scales) ptx::prefetch_tensormap(map);
}

// The first consumers ask L2 for their first stage. That need not wait for a tensor map, and is
// safe even if the kernel before is still writing the weights.
template <class Tile>
__device__ void prefetch_weights(const Cta<Tile>& cta, const Seat<Tile>& seat) {
  const Params<Tile>& p = cta.params;
  const u32 lane = threadIdx.x % 4, second = lane % 2;
  const Operand& b = p.weights[Tile::kGated * second];
  const u32 row = seat.column + !Tile::kGated * second;

  // Two lanes of a quad take its rows of codes, and the others one step of their scales.
  const u32 k = (cta.first_stage + seat.way) * kStageK + lane / 2 * seat.strip * kScaleBlockK;
  const char* codes = static_cast<const char*>(b.data) + row * b.row_stride_bytes + k / 2;
  const char* scales =
      static_cast<const char*>(b.scales) + scale_word_offset(row) +
      (uint64_t{row / kScaleBlockRows} * p.k + k) * (kScaleBlockBytes / kScaleBlockK);
  if (row < p.n && k < p.k) ptx::prefetch_l2(lane < 2 ? codes : scales);
}

// Where there are two loaders, one takes the codes and the other the rest.
template <class Tile, bool kCodes, bool kRest>
__device__ void run_loader(const Cta<Tile>& cta) {
  constexpr u32 kCodeBytes = sizeof PanelStage::codes, kScaleBytes = sizeof PanelStage::scales;
  constexpr auto kOnce = ptx::CachePolicy::kEvictFirst;
  const Params<Tile>& p = cta.params;
  if (Tile::kTokensByTma) ptx::griddepcontrol_wait();
  cta.for_each_stage(0, 1, [&](u32 stage, u32 slot, u32 phase) {
    ptx::mbarrier_wait(shared_address(&cta.barriers.free[slot]), phase ^ 1);
    if (kCodes && stage < cta.first_stage + cta.layout.slots && slot >= p.lead) {
      ptx::mbarrier_wait(cta.ready(slot - p.lead, 0), 0);
    }
    if constexpr (kRest && Tile::kTokensByTma) {
      const u32 loaded = shared_address(&cta.barriers.tokens_loaded[slot]);
      ptx::mbarrier_arrive_expect_tx(loaded, Tile::kTokenBytes);
      ptx::tma_load(shared_address(cta.tokens(slot)), p.tokens, {0, 0, stage * kStepsPerStage},
                    loaded, ptx::CachePolicy::kEvictNormal);
    }
    u32 i = 0;
#pragma unroll 1
    do {
      const u32 panel = cta.tile * cta.cut.panels + i;
      const u32 to = cta.panel(slot, i), ready = cta.ready(slot, i);
      ptx::mbarrier_arrive_expect_tx(ready, kCodes * kCodeBytes + kRest * kScaleBytes);
      // The later the wait, the fewer instructions follow it. One token has the time to repeat it.
      if (!Tile::kTokensByTma) ptx::griddepcontrol_wait();
      for (int j = 0; j < Tile::kProducts; ++j) {
        if constexpr (kCodes) {
          ptx::tma_load(to + j * kCodeBytes / 2, p.codes[j], Boxes<Tile>::codes(panel, stage),
                        ready, kOnce);
        }
        if constexpr (kRest) {
          ptx::tma_load(to + kCodeBytes + j * kScaleBytes / 2, p.scales[j],
                        Boxes<Tile>::scales(panel, stage), ready, kOnce);
        }
      }
    } while (++i < cta.cut.panels);
  });
}

}  // namespace nvfp4::sm90_few
