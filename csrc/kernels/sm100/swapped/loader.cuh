// What the loader requests for a swapped tile.
#pragma once

#include "kernels/sm100/loader.cuh"
#include "kernels/sm100/swapped/tile.cuh"

namespace nvfp4::sm100 {

template <class Tile>
__device__ void prefetch(const Params<Tile>& p, RunPlace, int /*rank*/) {
  for (const CUtensorMap& map : p.b) ptx::prefetch_tensormap(map);
  for (const CUtensorMap& map : p.sfb) ptx::prefetch_tensormap(map);
  for (const CUtensorMap* map : {&p.tall_a, &p.short_a, &p.sfa}) ptx::prefetch_tensormap(*map);
}

template <class Tile>
__device__ void load_weights(const Params<Tile>& p, const typename Tile::Stage& stage,
                             RunPlace place, uint32_t k, int rank, uint32_t barrier) {
  const auto load = [&](const uint8_t* to, const CUtensorMap& map, ptx::Box box) {
    ptx::tma_load_pair(shared_address(to), map, box, barrier, p.weight_policy);
  };
  if constexpr (Tile::kInterleaves) {
#pragma unroll
    for (int i = 0; i < ptx::kTmemLanes / kHalfWarp; ++i) {
      load(stage.weights[0] + i * kHalfWarp * kStageRowBytes, p.b[i % 2],
           {k * kStageRowBytes, place.column + i / 2 * 32 + rank * kHalfWarp, place.expert});
    }
    // As for gathered rows, a box is 8 lines of scales in each of the four steps.
    const uint32_t block =
        place.expert * ceil_div(p.n, kScaleBlockRows) + place.column / kScaleBlockRows;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t line = rank * kHalfWarp + i % 2 * 8;
      load(stage.weight_scales[0] + i * kStageScaleBytes / 4, p.sfb[i / 2],
           {line * 2, k * kStepsPerStage, block});
    }
  } else {
#pragma unroll
    for (int i = 0; i < Tile::kProducts; ++i) {
      const uint32_t row = place.column + i * Tile::kUpOffset + rank * ptx::kTmemLanes;
      load(stage.weights[i], p.b[i % Tile::kMatrices], {k * kStageRowBytes, row, place.expert});
      load(stage.weight_scales[i], p.sfb[i % Tile::kMatrices],
           {k * kStageScaleElements, row / kScaleBlockRows, place.expert});
    }
  }
}

// A CTA holds its half of each MMA's tokens. The two fetch the blocks of scales in turn, for both.
template <class Tile>
__device__ void load_tokens(const Params<Tile>& p, const typename Tile::Stage& stage,
                            RunPlace place, uint32_t k, int rank, uint32_t barrier) {
#pragma unroll
  for (int start = 0; start < Tile::kMostRows; start += kMostMmaColumns) {
    const int share = min(int(place.padded_rows()) - start, kMostMmaColumns) / kPairCtas;
#pragma unroll 1
    for (int row = 0; row < share;) {
      const bool tall = row + kTallBoxRows <= share;
      ptx::tma_load_pair(shared_address(stage.tokens + (start / kPairCtas + row) * kStageRowBytes),
                         tall ? p.tall_a : p.short_a,
                         {k * kStageRowBytes, place.first + start + rank * share + row, 0}, barrier,
                         kActivationPolicy);
      row += tall ? kTallBoxRows : kShortBoxRows;
    }
  }
#pragma unroll 1
  for (int block = rank; block * kScaleBlockRows < place.rows; block += kPairCtas) {
    ptx::tma_multicast_pair(shared_address(stage.token_scales[block]), p.sfa,
                            {k * kStageScaleElements, place.scale_row / kScaleBlockRows + block, 0},
                            barrier, kActivationPolicy);
  }
}

template <class Tile, class Products>
__device__ void load_stage(const Params<Tile>& p, typename Tile::Shared& shared, int index,
                           RunPlace place, uint32_t k, int rank) {
  const uint32_t weights = shared_address(&shared.gate_loaded[index]);
  const uint32_t tokens = shared_address(&shared.up_loaded[index]);
  load_weights(p, shared.stages[index], place, k, rank, ptx::mapa(weights, kLeader));
  load_tokens(p, shared.stages[index], place, k, rank, ptx::mapa(tokens, kLeader));
  if (rank == kLeader) {
    ptx::mbarrier_arrive_expect_tx(weights, kPairCtas * Tile::kProducts * Tile::kWeightBytes);
    ptx::mbarrier_arrive_expect_tx(tokens, kPairCtas * Tile::token_bytes(place.padded_rows()));
  }
}

}  // namespace nvfp4::sm100
