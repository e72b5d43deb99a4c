// The loader: fills a CTA's stages with TMA.
#pragma once

#include "kernels/sm100/params.cuh"

namespace nvfp4::sm100 {

// Each CTA fetches the scales of one weight matrix for both.
template <class Tile>
__device__ const CUtensorMap& weight_scales(const Params<Tile>& p, int rank) {
  return rank == kLeader ? p.sfb1 : p.sfb2;
}

template <class Tile>
__device__ ptx::Box weight_scales_box(Place place, uint32_t k, int rank) {
  const uint32_t row = place.column + rank * Tile::kUpOffset;
  return {k * kStageScaleElements, row / kScaleBlockRows, place.batch};
}

// Calls visit(box, offset) for the scales of this CTA's rows of A. Gathered rows have a box for
// each group of 8 lines, which holds all four steps.
template <class Tile, class Visit>
__device__ void for_each_sfa_box(Place place, uint32_t k, int rank, Visit visit) {
#pragma unroll
  for (int i = 0; i < (Tile::kGathers ? 3 : 1); ++i) {
    const uint32_t row = Tile::row_of(place.row, rank, i);
    const uint32_t block = row / kScaleBlockRows;
    visit(Tile::kGathers ? ptx::Box{row % 32 * 2, k * kStepsPerStage, block}
                         : ptx::Box{k * kStageScaleElements, block, place.batch},
          i * kStageScaleBytes / 4);
  }
}

// A stage's scales are requested last, so the first are sent for while the barriers are set up.
template <class Tile>
__device__ void prefetch(const Params<Tile>& p, Place first, int rank) {
  for (const CUtensorMap* map : {&p.b1, &p.b2, &weight_scales(p, rank), &p.sfa, &p.c}) {
    ptx::prefetch_tensormap(*map);
  }
  for (const CUtensorMap& map : p.a) ptx::prefetch_tensormap(map);
  ptx::tma_prefetch_l2(weight_scales(p, rank), weight_scales_box<Tile>(first, 0, rank),
                       p.weight_policy);
  for_each_sfa_box<Tile>(first, 0, rank, [&](ptx::Box box, int) {
    ptx::tma_prefetch_l2(p.sfa, box, kActivationPolicy);
  });
}

// Requests this CTA's share of a stage. Weights go first because they come from further away: other
// pairs bring A into L2.
template <class Tile, class Products>
__device__ void load_stage(const Params<Tile>& p, typename Tile::Shared& shared, int index,
                           Place place, uint32_t k, int rank) {
  using ptx::tma_load_pair, ptx::tma_multicast_pair;
  constexpr bool kGate = Products::kGate, kUp = Products::kUp;
  const auto& stage = shared.stages[index];
  const uint32_t gate_loaded = shared_address(&shared.gate_loaded[index]);
  const uint32_t up_loaded = shared_address(&shared.up_loaded[index]);
  const uint32_t gate = ptx::mapa(gate_loaded, kLeader), up = ptx::mapa(up_loaded, kLeader);
  const auto codes = [&](uint32_t row) { return ptx::Box{k * kStageRowBytes, row, place.batch}; };
  const uint32_t b1_row = place.column + rank * Tile::kCtaWeightRows;
  const uint32_t b2_row = b1_row + Tile::kUpOffset;
  const ptx::Box sfb = weight_scales_box<Tile>(place, k, rank);

  if (kGate) tma_load_pair(shared_address(stage.b1), p.b1, codes(b1_row), gate, p.weight_policy);
  if (kUp) tma_load_pair(shared_address(stage.b2), p.b2, codes(b2_row), up, p.weight_policy);
  const uint32_t a_row = Tile::row_of(place.row, rank, 0);
#pragma unroll
  for (int lane = 0; kGate && lane < (Tile::kGathers ? ptx::kTmemLanes : 1); lane += 32) {
    const ptx::Box gathered{k * kStageRowBytes, a_row % 32 + lane, a_row / kScaleBlockRows};
    tma_load_pair(shared_address(stage.a + lane * kStageRowBytes),
                  p.a[Tile::takes_leftovers(place.row, rank)],
                  Tile::kGathers ? gathered : codes(a_row), gate, kActivationPolicy);
  }
  if (kGate && rank == kLeader) {
    tma_multicast_pair(shared_address(stage.sfb1), p.sfb1, sfb, gate, p.weight_policy);
  }
  if (kUp && rank != kLeader) {
    tma_multicast_pair(shared_address(stage.sfb2), p.sfb2, sfb, up, p.weight_policy);
  }
  for_each_sfa_box<Tile>(place, k, rank, [&](ptx::Box box, int offset) {
    if (kGate)
      tma_load_pair(shared_address(stage.sfa + offset), p.sfa, box, gate, kActivationPolicy);
  });

  // Bytes may land before they are announced: the phase stays open until this arrival.
  if (rank == kLeader) {
    if (kGate) ptx::mbarrier_arrive_expect_tx(gate_loaded, kPairCtas * Tile::kGateBytes);
    if (kUp) ptx::mbarrier_arrive_expect_tx(up_loaded, kPairCtas * Tile::kUpBytes);
  }
}

// No load writes the codes and scales of idle lanes, so the epilogue warps zero them, once.
template <class Shared>
__device__ void clear_idle_lanes(Shared& shared) {
  const uint32_t thread = threadIdx.x - 32 * kFirstEpilogueWarp;
  for (auto& stage : shared.stages) {
    reinterpret_cast<uint4*>(stage.a + (thread / 64 * 32 + 24) * kStageRowBytes)[thread % 64] = {};
    reinterpret_cast<uint16_t*>(stage.sfa + kStageScaleBytes * 3 / 4)[thread] = 0;
  }
  ptx::fence_proxy_async();
  __syncwarp();
  ptx::fence_release_shared_cluster();
}

template <class Tile, class Where>
__device__ void run_loader(const Params<Tile>& p, typename Tile::Shared& shared, Where first,
                           int rank) {
  ptx::griddepcontrol_wait();
  ptx::cluster_wait();

  // The first stage stands apart, so that it does not wait for the loops to be set up.
  if (ptx::elect_sync()) load_stage<Tile, Both>(p, shared, 0, first, 0, rank);
  RingCursor<Tile::kStages> ring;
  ring.advance();

  p.order.for_each(first, [&](Where place, uint32_t round) {
    walk_k<Tile>(round == 0 ? 1 : 0, p.stages, ring, [&](auto products, int k, auto at) {
      using P = decltype(products);
      if (P::kGate) wait(shared.stage_free[at.stage], at.phase ^ 1);
      if (ptx::elect_sync()) load_stage<Tile, P>(p, shared, at.stage, place, k, rank);
    });
  });

  // A CTA must not exit while a commit is on its way to one of its barriers.
#pragma unroll 1
  for (int i = 0; i < Tile::kStages; ++i, ring.advance()) {
    wait(shared.stage_free[ring.stage], ring.phase ^ 1);
  }
}

}  // namespace nvfp4::sm100
