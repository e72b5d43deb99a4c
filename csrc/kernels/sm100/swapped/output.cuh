// The epilogue warps of a swapped tile. A thread has one column of c, and takes a chunk of tokens
// at a time. The two warps that share a quarter of TMEM's lanes take turns along the run.
#pragma once

#include "epilogues/encoded.cuh"
#include "kernels/sm100/output.cuh"
#include "kernels/sm100/swapped/tile.cuh"
#include "ptx/tcgen05_lanes.cuh"

namespace nvfp4::sm100 {

using Chunk = float[kChunkRows];

template <class Tile>
struct SwappedWarp {
  using Epilogue = typename Tile::Op::Epilogue;
  static constexpr bool kIsDense = kHasOrder<typename Tile::Op, Dense>;

  // The second half of a warp has the next 16 columns. In an interleaved tile it has the same
  // columns of the next chunk, so that a turn is two chunks.
  static constexpr int kHalfTokens = Tile::kInterleaves ? kChunkRows : 0;
  static constexpr int kHalfColumns = Tile::kInterleaves ? 0 : kHalfWarp;
  static constexpr int kTurnRows = kChunkRows + kHalfTokens;
  static constexpr int kChunks = Tile::kInterleaves ? 2 : Tile::kProducts;

  const Params<Tile>& p;
  const Epilogue& epilogue;
  StagedChunk& staging;
  RunPlace place;
  uint32_t sums, first_column, first_token;
  uint32_t lane = threadIdx.x % 32, half = lane / kHalfWarp;

  __device__ void finish(uint64_t& done, uint32_t parity) const {
    float next_factor = row_factor(first_token);
    wait(done, parity);
    __syncwarp();
    ptx::tcgen05_fence_after_thread_sync();

#pragma unroll 1
    for (uint32_t token = first_token; token < place.rows; token += 2 * kTurnRows) {
      Chunk chunks[kChunks], factors;
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        constexpr int kApart = Tile::kInterleaves ? kChunkRows : Tile::kMostRows;
        ptx::tcgen05_ld_32x32b(chunks[i], sums + token + i * kApart);
      }
#pragma unroll
      for (int i = 0; i < kChunkRows; ++i) {
        factors[i] = __shfl_sync(0xffffffff, next_factor, half * kHalfTokens + i);
      }
      next_factor = row_factor(token + 2 * kTurnRows);
      ptx::tcgen05_wait_ld();
      if constexpr (Tile::kInterleaves) trade(chunks[0], chunks[1]);
      finish_turn(chunks, factors, token);
    }
    if constexpr (kIsEncoded<Epilogue> && kIsDense) clear_padding();
  }

 private:
  // Lane i reads that of a turn's token i.
  __device__ float row_factor(uint32_t token) const {
    return epilogue.row(place.first + min(token + lane % kTurnRows, place.rows - 1));
  }

  // One half has the gate sums of both chunks, and the other the up sums. Each ends with the gate
  // sums of its own chunk in `first`, and the up sums in `second`.
  __device__ void trade(Chunk& first, Chunk& second) const {
#pragma unroll
    for (int i = 0; i < kChunkRows; ++i) {
      const float got = __shfl_xor_sync(0xffffffff, half ? first[i] : second[i], kHalfWarp);
      first[i] = half ? got : first[i], second[i] = half ? second[i] : got;
    }
  }

  __device__ void finish_turn(Chunk (&chunks)[kChunks], const Chunk& factors,
                              uint32_t token) const {
    if constexpr (Tile::kGated) {
      Chunk &gate = chunks[0], &up = chunks[1];
#pragma unroll
      for (int i = 0; i < kChunkRows; ++i) {
        if (i % 2 == 0) epilogue.early(gate[i], gate[i + 1], factors[i], factors[i + 1]);
        up[i] = epilogue.combine(gate[i], up[i], factors[i]);
      }
      store(up, token, first_column);
    } else {
#pragma unroll
      for (int j = 0; j < kChunks; ++j) {
        const uint32_t start = first_column + j * Tile::kUpOffset;
        const auto column = epilogue.column(min(start + lane, p.n - 1));
#pragma unroll
        for (int i = 0; i < kChunkRows; ++i) {
          chunks[j][i] = epilogue.finish(chunks[j][i], factors[i], column);
        }
        store(chunks[j], token, start);
      }
    }
  }

  // An expert with no factor for its next product leaves 16 bits in c, for a later launch.
  __device__ void store(const Chunk& outputs, uint32_t token, uint32_t start) const {
    if constexpr (kIsEncoded<Epilogue>) {
      if (kIsDense || epilogue.has_factor()) return store_encoded(outputs, token, start);
    }
    const uint32_t own = token + half * kHalfTokens;
    const uint32_t column = start + half * kHalfColumns + lane % kHalfWarp;
    auto* to = p.c + int64_t{place.first + own} * p.n + column;
#pragma unroll
    for (int i = 0; i < kChunkRows; ++i, to += p.n) {
      if (own + i < place.rows && column < p.n) epilogue.store(to, {outputs[i]});
    }
    __syncwarp();
  }

  // A group lies across half a warp. Through shared memory, each lane gets one of the turn's 32.
  __device__ uint32_t group_token() const { return lane / 2 + lane % 2 * kHalfTokens; }
  __device__ uint32_t group_column() const { return lane % 2 * kHalfColumns; }

  __device__ void store_encoded(const Chunk& outputs, uint32_t token, uint32_t start) const {
#pragma unroll
    for (int i = 0; i < kChunkRows; i += 2) {
      const uint32_t both = epilogue.pack(outputs[i], outputs[i + 1]);
      staging[i][lane] = both, staging[i + 1][lane] = both >> 16;
    }
    __syncwarp();
    const uint32_t group = shared_address(&staging[lane / 2][lane % 2 * kHalfWarp]);
    if (const uint32_t own = token + group_token(); own < place.rows) {
      epilogue.store_group(ptx::ld_shared_v4(group), ptx::ld_shared_v4(group + 16),
                           place.first + own, place.scale_row + own, start + group_column());
    }
    __syncwarp();
  }

  __device__ void clear_padding() const {
    static_assert(Tile::kGated, "this covers the columns of one product");
    const uint32_t end = place.rows + -place.rows % kScaleBlockRows;
    for (uint32_t own = place.rows + first_token + group_token(); own < end; own += 2 * kTurnRows) {
      epilogue.clear_group(place.scale_row + own, first_column + group_column());
    }
  }
};

template <class Tile>
__device__ void run_epilogue(const Params<Tile>& p, typename Tile::Shared& shared, uint32_t tmem,
                             RunPlace first, int rank, int warp) {
  const uint32_t index = warp - kFirstEpilogueWarp, first_lane = warp % 4 * 32;
  const uint32_t offset = first_lane + rank * (Tile::kInterleaves ? kHalfWarp : ptx::kTmemLanes);
  ptx::griddepcontrol_wait();
  p.order.for_each(first, [&](RunPlace place, uint32_t round) {
    free_sums(shared);
    const typename Tile::Op::Epilogue epilogue(p.epilogue, 1.0f, place.expert);
    const SwappedWarp<Tile> out{p,
                                epilogue,
                                shared.staging[index],
                                place,
                                tmem + ptx::tmem_offset(first_lane, 0),
                                place.column + offset,
                                index / 4 * SwappedWarp<Tile>::kTurnRows};
    out.finish(shared.gate_done, round % 2);
  });
}

}  // namespace nvfp4::sm100
