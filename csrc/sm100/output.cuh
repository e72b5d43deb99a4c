// The epilogue warps: from sums in tensor memory to rows of c.
#pragma once

#include "sm100/params.cuh"

namespace nvfp4::sm100 {

// A thread handles a row's outputs in runs that fill one 32-byte sector of c.
inline constexpr int kRun = 16;

// Stores as much of a run as lies inside c: `columns_left` is a multiple of 8, and may be negative.
__device__ inline void store_run(uint16_t* run, const uint32_t (&pairs)[kRun / 2], int columns_left,
                                 bool is_sector) {
  if (is_sector) {
    if (columns_left > 0) ptx::st_global_v8(run, pairs);
  } else {
    uint4* halves = reinterpret_cast<uint4*>(run);
    if (columns_left > 0) halves[0] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    if (columns_left > kRun / 2) halves[1] = {pairs[4], pairs[5], pairs[6], pairs[7]};
  }
}

// A warp can reach only one quarter of TMEM's lanes, so two warps share each 32 rows by columns.
template <class Tile>
__device__ void run_epilogue(const Params<Tile>& p, typename Tile::Shared& shared, uint32_t tmem,
                             int rank, int warp) {
  constexpr int kWarpColumns = Tile::kColumns / (kEpilogueWarps / 4), kRuns = kWarpColumns / kRun;
  const int warp_row = warp % 4 * 32, warp_column = (warp - kFirstEpilogueWarp) / 4 * kWarpColumns;
  const uint32_t sums = tmem + ptx::tmem_offset(warp_row, warp_column);
  const auto wait_for_sums = [](uint64_t& done, uint32_t parity) {
    wait(done, parity);
    __syncwarp();
    ptx::tcgen05_fence_after_thread_sync();
  };

  ptx::griddepcontrol_wait();
  const typename Tile::Op::Epilogue epilogue(p.epilogue, 1.0f, 0);
  p.order.for_each(p.order.first(), [&](Place place, uint32_t round) {
    // For the first tile, this tells the leader that this CTA's TMEM has been allocated.
    ptx::tcgen05_fence_before_thread_sync();
    __syncwarp();
    if (ptx::elect_sync()) {
      ptx::mbarrier_arrive_relaxed_cluster(ptx::mapa(shared_address(&shared.sums_free), kLeader));
    }

    const int first_row = place.row + rank * kCtaRows + warp_row,
              row = first_row + threadIdx.x % 32;
    const int column = place.column + warp_column;
    const int columns_left = row < p.m ? p.n - column : 0;
    uint16_t* out = p.c + (int64_t{place.batch} * p.m + row) * p.n + column;
    const auto own = epilogue.row(min(row, p.m - 1));

    // Warps below the last row skip the SiLU. Without a branch here ptxas lifts the second wait,
    // which can suspend the warp, into the middle of it.
    float gate[kRuns][kRun] = {};
    wait_for_sums(shared.gate_done, round % 2);
    if (first_row < p.m) {
#pragma unroll
      for (int r = 0; r < kRuns; ++r) {
        ptx::tcgen05_ld_32x32b(gate[r], sums + Tile::kGateColumn + r * kRun);
        ptx::tcgen05_wait_ld();
#pragma unroll
        for (int i = 0; i < kRun; i += 2) epilogue.early(gate[r][i], gate[r][i + 1], own, own);
      }
    }

    wait_for_sums(shared.up_done, round % 2);
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
      float up[kRun];
      uint32_t pairs[kRun / 2];
      ptx::tcgen05_ld_32x32b(up, sums + Tile::kUpColumn + r * kRun);
      ptx::tcgen05_wait_ld();
#pragma unroll
      for (int i = 0; i < kRun; i += 2) {
        pairs[i / 2] = epilogue.pack(epilogue.combine(gate[r][i], up[i], own),
                                     epilogue.combine(gate[r][i + 1], up[i + 1], own));
      }
      store_run(out + r * kRun, pairs, columns_left - r * kRun, p.rows_start_sectors);
      __syncwarp();
    }
  });
}

}  // namespace nvfp4::sm100
