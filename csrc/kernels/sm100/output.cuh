// The epilogue warps: from sums in tensor memory to rows of c.
//
// A warp sends its 16 lanes through shared memory and TMA a strip at a time, so that one
// strip's store runs beside the next one's arithmetic.
#pragma once

#include "kernels/sm100/params.cuh"

namespace nvfp4::sm100 {

// A thread's part of a strip: columns 8i + 2c and 8i + 2c + 1 of its quad's row, where c is its
// place in the quad.
using Strip = float[16];

// Returns once this warp's stores have read their shared memory. To commit each would cost time.
__device__ inline void wait_for_stores() {
  ptx::bulk_commit_group();
  ptx::bulk_wait_group_read();
  __syncwarp();
}

// One warp's part of a tile. Strips come in twos, one above the other.
template <class Tile>
struct WarpOutput {
  const Params<Tile>& p;
  typename Tile::Shared& shared;
  uint32_t sums, staging, parity;
  Place place;
  uint32_t rows[2];  // Where the upper and the lower strips start.

  // A branch on this also stops ptxas from lifting a strip's SiLU above the store before it, or a
  // wait above the SiLU before it.
  __device__ bool has(int strip) const { return rows[strip % 2] < p.m; }

  // The thread's row in a strip, or the last row of c where that lies beyond.
  __device__ int row(int strip) const {
    return min(rows[strip % 2] + threadIdx.x % 32 / 4, p.m - 1);
  }

  __device__ void wait_for(uint64_t& done) const {
    wait(done, parity);
    __syncwarp();
    ptx::tcgen05_fence_after_thread_sync();
  }

  __device__ void load(Strip (&strips)[Tile::kStrips], int tmem_column) const {
#pragma unroll
    for (int s = 0; s < Tile::kStrips; s += 2) {
      ptx::tcgen05_ld_16x256b(strips[s], strips[s + 1], sums + tmem_column + s / 2 * kStripColumns);
    }
    ptx::tcgen05_wait_ld();
  }

  // `pair(i)` gives the thread's outputs i and i + 1, packed. Returns the strip's address.
  template <class Pair>
  __device__ uint32_t stage(int strip, Pair pair) const {
    const uint32_t lane = threadIdx.x % 32, start = staging + strip * kStripBytes;
#pragma unroll
    for (int i = 0; i < 16; i += 8) {
      const uint32_t swizzled = (i / 2 + lane / 8) ^ lane % 8;
      ptx::stmatrix_x4(start + lane % 8 * 128 + swizzled * 16,
                       {pair(i), pair(i + 2), pair(i + 4), pair(i + 6)});
    }
    return start;
  }

  // TMA leaves out what lies beyond c.
  template <class Pair>
  __device__ void store(int strip, uint32_t first_column, Pair pair) const {
    const uint32_t start = stage(strip, pair);
    ptx::fence_proxy_async();
    __syncwarp();
    if (ptx::elect_sync()) {
      const uint32_t column = first_column + strip / 2 * kStripColumns;
      ptx::tma_store(p.c, {column, rows[strip % 2], place.batch}, start);
    }
    __syncwarp();
  }
};

// Before the first tile, this tells the leader that this CTA's TMEM has been allocated.
template <class Shared>
__device__ void free_sums(Shared& shared) {
  ptx::tcgen05_fence_before_thread_sync();
  __syncwarp();
  if (ptx::elect_sync()) {
    ptx::mbarrier_arrive_relaxed_cluster(ptx::mapa(shared_address(&shared.sums_free), kLeader));
  }
}

template <class Tile>
__device__ void run_epilogue(const Params<Tile>& p, typename Tile::Shared& shared, uint32_t tmem,
                             Place first, int rank, int warp) {
  // A warp can reach only one quarter of TMEM's lanes.
  const int index = warp - kFirstEpilogueWarp, quarter = warp % 4, group = index / 4 * 2;
  const uint32_t sums = tmem + ptx::tmem_offset(quarter * 32 + group * 8, 0);
  const uint32_t staging = shared_address(shared.staging[index]);

  ptx::griddepcontrol_wait();
  const typename Tile::Op::Epilogue epilogue(p.epilogue, 1.0f, 0);
  p.order.for_each(first, [&](Place place, uint32_t round) {
    free_sums(shared);
    const auto row = [&](int g) {
      return Tile::kGathers && g == 3 ? p.m : Tile::row_of(place.row, rank, g) + quarter * 32;
    };
    wait_for_stores();
    Tile::Output::finish(
        WarpOutput<Tile>{p, shared, sums, staging, round % 2, place, {row(group), row(group + 1)}},
        epilogue);
  });
}

}  // namespace nvfp4::sm100
