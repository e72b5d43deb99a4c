// Ways to cut c into tiles, and the TMA requests with which a CTA fills a stage under each.
//
// They are the Blackwell kernel's, in its order, except that each CTA has its own barrier: Hopper
// cannot signal a peer's.
#pragma once

#include "core/tensor_map.h"
#include "epilogue/silu.cuh"
#include "ptx/tma.cuh"
#include "sm100/configs.cuh"

namespace nvfp4::proxy {

struct Params {
  CUtensorMap a[2], b[2][2];  // Gathering takes boxes of two shapes.
  CUtensorMap sfa, sfb[2], c;
  uint16_t* output;
  int n, stages;
  float one;  // Unknown to the compiler.
};

// A CTA's tile, counted down and across c, and its rank in the pair.
struct Cta {
  uint32_t down, across, rank;
};

struct Op {
  using Epilogue = Silu;
};

__device__ inline void multicast(uint32_t destination, const CUtensorMap& map, ptx::Box box,
                                 uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;"
      :
      : "r"(destination), "l"(&map), "r"(box.x), "r"(box.y), "r"(box.z), "r"(barrier),
        "h"(ptx::kBothCtas), "l"(uint64_t(ptx::CachePolicy::kEvictFirst))
      : "memory");
}

// A pair computes kRows x kColumns outputs. 192 rows are gathered as in the kernel. With 96
// columns, a tile takes 16 lines of one block of scales and 8 of another, with the rows they serve.
template <int kRows_, int kColumns_>
struct Tiling {
  static constexpr int kRows = kRows_, kColumns = kColumns_;
  static constexpr bool kGathersRows = kRows == 192, kGathersColumns = kColumns == 96;
  using Tile = sm100::TileConfig<Op, kRows, kGathersColumns ? 128 : kColumns, 0>;
  using Stage = typename Tile::Stage;
  static constexpr int kTilesDown = kGathersRows ? 4 : 2;  // Whole tiles in either case.
  static constexpr int kStageBytes =
      Tile::kGateBytes + Tile::kUpBytes - (kGathersColumns ? 2 * Tile::kUpBytes / 4 : 0);

  __device__ static uint32_t row_of(Cta cta, int group) {
    return Tile::row_of(cta.down * kRows, cta.rank, group);
  }

  // Two tiles of gathered columns take three halves of blocks: one each, and one that they share.
  __device__ static uint32_t piece_column(Cta cta, int piece) {
    const uint32_t side = cta.across % 2, half = cta.across / 2 * 3 + (piece ? 2 : side);
    return half / 2 * kScaleBlockRows + half % 2 * 16 + piece * side * 8;
  }

  static Params params(const Problem& p, int stages) {
    const auto lines_map = [&](const Operand& operand, int rows) {
      return sm100::gathered_scales_map({rows, 0, p.k, 1, operand});
    };
    Params params;
    params.output = static_cast<uint16_t*>(p.c);
    params.n = p.n, params.stages = stages, params.one = 1;
    params.a[0] = kGathersRows ? sm100::gathered_codes_map(p, 1) : codes_map(p, p.a, p.m, 128);
    params.a[1] = sm100::gathered_codes_map(p, 3);
    params.sfa = kGathersRows ? lines_map(p.a, p.m) : scales_map(p, p.a, p.m, 1);
    for (int i = 0; i < 2; ++i) {
      const Operand& b = i ? p.b2 : p.b1;
      params.b[i][0] = codes_map(p, b, p.n, kGathersColumns ? 16 : kColumns / 2);
      params.b[i][1] = codes_map(p, b, p.n, 8);
      params.sfb[i] = kGathersColumns ? lines_map(b, p.n) : scales_map(p, b, p.n, 1);
    }
    params.c = output_map(p, sm100::kStripColumns, 8, CU_TENSOR_MAP_SWIZZLE_128B);
    return params;
  }

  __device__ static void load(const Params& p, uint32_t stage, uint32_t barrier, uint32_t k,
                              Cta cta) {
    const auto codes = [&](uint32_t offset, const CUtensorMap& map, uint32_t row, bool weights) {
      ptx::tma_load(stage + offset, map, {k * kStageRowBytes, row, 0}, barrier,
                    weights ? ptx::CachePolicy::kEvictFirst : ptx::CachePolicy::kEvictNormal);
    };
    const auto scales = [&](uint32_t row, bool gathered) {
      return gathered ? ptx::Box{row % 32 * 2, k * kStepsPerStage, row / kScaleBlockRows}
                      : ptx::Box{k * kStageScaleElements, row / kScaleBlockRows, 0};
    };

    for (int i = 0; i < 2; ++i) {
      const uint32_t b = offsetof(Stage, b1) + i * sizeof(Stage::b1);
      if (!kGathersColumns) codes(b, p.b[i][0], (2 * cta.across + cta.rank) * kColumns / 2, true);
      for (int j = 0; kGathersColumns && j < 4; ++j) {
        const uint32_t row = piece_column(cta, j % 2) + cta.rank * 64 + j / 2 * 32;
        codes(b + j * 16 * kStageRowBytes, p.b[i][j % 2], row, true);
      }
    }
    const uint32_t a_row = row_of(cta, 0);
    if (!kGathersRows) codes(0, p.a[0], a_row, false);
    for (int lane = 0; kGathersRows && lane < 128; lane += 32) {
      ptx::tma_load(stage + lane * kStageRowBytes,
                    p.a[Tile::takes_leftovers(cta.down * kRows, cta.rank)],
                    {k * kStageRowBytes, a_row % 32 + lane, a_row / kScaleBlockRows}, barrier,
                    ptx::CachePolicy::kEvictNormal);
    }
    for (int i = 0; i < (kGathersColumns ? 3 : 1); ++i) {
      const uint32_t row =
          kGathersColumns ? piece_column(cta, i / 2) + i % 2 * 8 : cta.across * kColumns;
      multicast(stage + offsetof(Stage, sfb1) + cta.rank * kStageScaleBytes + i * 512,
                p.sfb[cta.rank], scales(row, kGathersColumns), barrier);
    }
    for (int i = 0; i < (kGathersRows ? 3 : 1); ++i) {
      ptx::tma_load(stage + offsetof(Stage, sfa) + i * 512, p.sfa,
                    scales(row_of(cta, i), kGathersRows), barrier, ptx::CachePolicy::kEvictNormal);
    }
  }
};

}  // namespace nvfp4::proxy
