// The two roles that keep Hopper's consumers fed: the decoder of A, and the couriers.
#pragma once

#include "core/pipeline.cuh"
#include "ptx/cluster.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/tma.cuh"
#include "sm90/tile.cuh"

namespace nvfp4::sm90 {

using ptx::shared_address;

// Starts loading the CTA's stage `index`. A goes first, since it has further to go.
template <class Tile>
__device__ void load_stage(const Params<typename Tile::Op>& params, typename Tile::Shared& shared,
                           const Work& work, unsigned index) {
  const unsigned place = index % Tile::kStages, k = work.first_stage + index;
  const auto load = [&](void* codes, const CUtensorMap& codes_map, void* scales,
                        const CUtensorMap& scales_map, unsigned row, uint32_t loaded) {
    ptx::tma_load(shared_address(codes), codes_map, {k * kStageRowBytes, row, work.batch}, loaded,
                  params.cache_policy);
    ptx::tma_load(shared_address(scales), scales_map,
                  {k * kStageScaleElements, row / kScaleBlockRows, work.batch}, loaded,
                  params.cache_policy);
  };
  auto& stage = shared.stages[place];
  const uint32_t a_loaded = shared_address(&shared.a_loaded[place]);
  ptx::mbarrier_arrive_expect_tx(a_loaded, sizeof stage.a + sizeof stage.sfa);
  load(stage.a, params.a, stage.sfa, params.sfa, work.decoded_row, a_loaded);

  const uint32_t b_loaded = shared_address(&shared.b_loaded[place]);
  ptx::mbarrier_arrive_expect_tx(b_loaded, sizeof stage.b + sizeof stage.sfb);
  load(stage.b[0], params.b[0], stage.sfb[0], params.sfb[0], work.column, b_loaded);
  load(stage.b[1], params.b[1], stage.sfb[1], params.sfb[1], work.column, b_loaded);
}

// The rows of slot `step` that this CTA decodes.
template <class Tile>
__device__ uint32_t own_rows(typename Tile::Shared& shared, const Work& work, int step) {
  const int first = Tile::kSplitsK ? 0 : work.rank * Tile::kDecodedRows;
  return shared_address(&shared.slots[step][first * Tile::kSlotRowBytes]);
}

// Each register that a lane decodes is its part of an 8x8 matrix. So stmatrix lays A out in the
// very order of K in which a consumer's registers hold the weights.
template <class Tile>
__device__ void run_decoder(const Params<typename Tile::Op>& params, typename Tile::Shared& shared,
                            const Work& work, int warp) {
  constexpr int kGroups = Tile::kDecodedRows / kWarpgroupWarps / 8;
  const int lane = threadIdx.x % 32, first_row = warp * kGroups * 8;
  // Where K is split, the rows that this CTA will finish go first.
  const int first_source_row = first_row ^ (Tile::kSplitsK ? work.rank * Tile::kOutputRows : 0);
  RowReader readers[kGroups];
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    readers[group] = RowReader(first_source_row + 8 * group + lane / 4, work.decoded_row);
  }
  const uint32_t offset = (first_row + lane % 8) * Tile::kSlotRowBytes + (lane / 8 ^ lane % 8) * 16;

  RingCursor<Tile::kStages> ring;
  for (int index = 0; index < params.stages; ++index, ring.advance()) {
    auto& stage = shared.stages[ring.stage];
    ptx::mbarrier_wait(shared_address(&shared.a_loaded[ring.stage]), ring.phase);
#pragma unroll
    for (int step = 0; step < kStepsPerStage; ++step) {
#pragma unroll
      for (RowReader& reader : readers) {
        reader.load(step, shared_address(stage.a), shared_address(stage.sfa));
      }
      ptx::mbarrier_wait(shared_address(&shared.slot_consumed[step]), index % 2 ^ 1);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const uint32_t rows = own_rows<Tile>(shared, work, step) + 8 * group * Tile::kSlotRowBytes;
        ptx::stmatrix_x4(rows + offset, readers[group].decode(step, 0));
        ptx::stmatrix_x4(rows + (offset ^ 64), readers[group].decode(step, 1));
      }
      __syncwarp();
      if (lane == 0) ptx::mbarrier_arrive(shared_address(&shared.slot_written[step]));
    }
  }
}

// One thread for each slot does what would stall the decoder: the proxy fence, the copy to the
// peer, and TMA.
template <class Tile>
__device__ void run_courier(const Params<typename Tile::Op>& params, typename Tile::Shared& shared,
                            const Work& work, int step) {
  // Step 2 is the last to read packed data. Once its slot has been written anew, consumers and
  // decoder have all left the stage before. So that slot's courier does the reloading.
  const bool reloads = step == 2;
  const uint32_t peer = work.rank ^ 1;
  const uint32_t rows = own_rows<Tile>(shared, work, step);
  const uint32_t ready = shared_address(&shared.slot_ready[step]);

  // The rest of the ring holds back, so as not to delay the loads that everyone is waiting for.
  // Then the couriers with the most time to spare start on it.
  const int first = kStepsPerStage - step, filled = min(Tile::kStages, params.stages);
  if (first < filled) ptx::mbarrier_wait(shared_address(&shared.b_loaded[0]), 0);
#pragma unroll 1
  for (int index = first; index < filled; index += kStepsPerStage) {
    load_stage<Tile>(params, shared, work, index);
  }
#pragma unroll 1
  for (int index = 0; index < params.stages; ++index) {
    ptx::mbarrier_wait(shared_address(&shared.slot_written[step]), index % 2);
    ptx::fence_proxy_async();
    if constexpr (Tile::kSplitsK) {
      ptx::mbarrier_arrive(ready);
    } else {
      constexpr int kBytes = Tile::kDecodedRows * Tile::kSlotRowBytes;
      ptx::bulk_copy_to_peer(ptx::mapa(rows, peer), rows, kBytes, ptx::mapa(ready, peer));
      ptx::mbarrier_arrive_expect_tx(ready, kBytes);  // What the peer sends in return.
    }
    const int next = index - 1 + Tile::kStages;
    if (reloads && index > 0 && next < params.stages) load_stage<Tile>(params, shared, work, next);
  }
  if (Tile::kSplitsK && reloads) {
    ptx::mbarrier_arrive_cluster(ptx::mapa(shared_address(shared.peer_has_room), peer));
  }
}

}  // namespace nvfp4::sm90
