// The loader: fills a CTA's stages with TMA.
#pragma once

#include "sm100/params.cuh"

namespace nvfp4::sm100 {

// The boxes that one CTA loads for a stage of a place.
template <class Tile>
struct Boxes {
  ptx::Box a, b, sfa, sfb;

  __device__ Boxes(Place place, int k, int rank) {
    const uint32_t codes = k * kStageRowBytes, scales = k * kStageScaleElements;
    a = {codes, place.row + rank * kCtaRows, place.batch};
    b = {codes, place.column + rank * Tile::kCtaWeightRows, place.batch};
    sfa = {scales, a.y / kScaleBlockRows, place.batch};
    sfb = {scales, place.column / kScaleBlockRows, place.batch};
  }
};

// Each CTA fetches the scales of one weight matrix for both.
template <class Tile>
__device__ const CUtensorMap& weight_scales(const Params<Tile>& p, int rank) {
  return rank == kLeader ? p.sfb1 : p.sfb2;
}

template <class Tile>
__device__ void prefetch_maps(const Params<Tile>& p, int rank) {
  for (const CUtensorMap* map : {&p.b1, &p.b2, &p.a, &weight_scales(p, rank), &p.sfa}) {
    ptx::prefetch_tensormap(*map);
  }
}

// Requests this CTA's share of a stage. Weights go first because they come from further away: other
// pairs bring A into L2.
template <class Tile, class Products>
__device__ void load_stage(const Params<Tile>& p, typename Tile::Shared& shared, int index,
                           const Boxes<Tile>& box, int rank) {
  using ptx::tma_load_pair, ptx::tma_multicast_pair;
  constexpr bool kGate = Products::kGate, kUp = Products::kUp;
  const auto& stage = shared.stages[index];
  const uint32_t gate_loaded = shared_address(&shared.gate_loaded[index]);
  const uint32_t up_loaded = shared_address(&shared.up_loaded[index]);
  const uint32_t gate = ptx::mapa(gate_loaded, kLeader), up = ptx::mapa(up_loaded, kLeader);

  if (kGate) tma_load_pair(shared_address(stage.b1), p.b1, box.b, gate, p.weight_policy);
  if (kUp) tma_load_pair(shared_address(stage.b2), p.b2, box.b, up, p.weight_policy);
  if (kGate) tma_load_pair(shared_address(stage.a), p.a, box.a, gate, kActivationPolicy);
  if (kGate && rank == kLeader) {
    tma_multicast_pair(shared_address(stage.sfb1), p.sfb1, box.sfb, gate, p.weight_policy);
  }
  if (kUp && rank != kLeader) {
    tma_multicast_pair(shared_address(stage.sfb2), p.sfb2, box.sfb, up, p.weight_policy);
  }
  if (kGate) tma_load_pair(shared_address(stage.sfa), p.sfa, box.sfa, gate, kActivationPolicy);

  // Bytes may land before they are announced: the phase stays open until this arrival.
  if (rank == kLeader) {
    if (kGate) ptx::mbarrier_arrive_expect_tx(gate_loaded, kPairCtas * Tile::kGateBytes);
    if (kUp) ptx::mbarrier_arrive_expect_tx(up_loaded, kPairCtas * Tile::kUpBytes);
  }
}

template <class Tile>
__device__ void run_loader(const Params<Tile>& p, typename Tile::Shared& shared, int rank) {
  // All this is done while the barriers are being set up.
  const Place first = p.order.first();
  ptx::griddepcontrol_wait();
  if (ptx::elect_sync()) {
    const Boxes<Tile> box(first, 0, rank);
    ptx::tma_prefetch_l2(weight_scales(p, rank), box.sfb, p.weight_policy);
    ptx::tma_prefetch_l2(p.sfa, box.sfa, kActivationPolicy);
  }
  __syncwarp();
  ptx::cluster_wait();

  RingCursor<Tile::kStages> ring;
  p.order.for_each(first, [&](Place place, uint32_t round) {
    const int fresh_stages = round == 0 ? Tile::kStages : 0;
    walk_k<Tile>(p.stages, ring, [&](auto products, int k, auto at) {
      using P = decltype(products);
      if (P::kGate && k >= fresh_stages) wait(shared.stage_free[at.stage], at.phase ^ 1);
      if (ptx::elect_sync()) load_stage<Tile, P>(p, shared, at.stage, {place, k, rank}, rank);
    });
  });

  // A CTA must not exit while a commit is on its way to one of its barriers.
#pragma unroll 1
  for (int i = 0; i < Tile::kStages; ++i, ring.advance()) {
    wait(shared.stage_free[ring.stage], ring.phase ^ 1);
  }
}

}  // namespace nvfp4::sm100
