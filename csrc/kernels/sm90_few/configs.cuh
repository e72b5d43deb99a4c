// The configs of the kernel for few tokens: how each lays out shared memory, and how it is
// launched.
#pragma once

#include "host/launch.h"
#include "kernels/sm90_few/estimate.cuh"
#include "kernels/sm90_few/kernel.cuh"

namespace nvfp4::sm90_few {

// It has no slots if the kernel cannot be cut so.
template <class Tile>
Layout lay_out(Cut cut) {
  const u32 consumers = cut.consumers(), warps = kWarpgroupWarps * consumers;
  if (consumers < 2 || consumers > Tile::kMostConsumers || cut.ways > kMostWays) return {};
  const u32 slot_bytes = Tile::kTokenBytes + cut.panels * sizeof(PanelStage);
  const u32 sum_bytes =
      cut.ways > 1 && !Tile::kSumsOverwriteRing ? 32 * warps * sizeof(typename Tile::Sums) : 0;
  const u32 parcel_bytes = ceil_div(Tile::kOctets, cut.ways) * 32 * sizeof(float4);
  const u32 inbox_bytes = (cut.splits - 1) * ceil_div(warps, cut.splits) * parcel_bytes;
  const u32 factor_bytes = Tile::kTokens == 1 ? kMostSlots * sizeof(float) : 0;
  const u32 room = kSharedCapacityBytes - sizeof(Barriers) - sum_bytes - inbox_bytes - factor_bytes;

  // More would put more bytes in flight than memory needs. See loader.cuh.
  const u32 turn = std::max<u32>(cut.ways, Tile::kShifts), barriers = kWarpgroupWarps + warps;
  const u32 wanted = ceil_div(std::min(ceil_div(13, cut.panels), 8), turn) * turn;
  const u32 slots = std::min({wanted, room / slot_bytes, barriers / cut.panels}) / turn * turn;
  if (slots < 2 || turn % Tile::kShifts) return {};
  const u32 ring_end = sizeof(Barriers) + slots * slot_bytes, inbox = ring_end + sum_bytes;
  const u32 sums = Tile::kSumsOverwriteRing ? sizeof(Barriers) : ring_end;
  return {slots, slot_bytes, sums, inbox, parcel_bytes, inbox + inbox_bytes};
}

template <class Tile>
Plan plan_cut(const typename Tile::Op::Problem& p, Cut cut) {
  const Layout layout = lay_out<Tile>(cut);
  require(layout.slots, "variant must be a cut that fits, but is ", cut.packed());
  Params<Tile> params{cut, layout, Divisor(cut.splits), Divisor(cut.panels)};
  params.stages = ceil_div(p.k, kStageK), params.m = p.m, params.n = p.n, params.k = p.k;
  // These two were the best of those timed on an H200.
  if constexpr (Tile::kTokens == 1) {
    constexpr u32 kLeadByPanels[] = {6, 3, 4, 3, 3, 2, 1};
    params.prefetchers = 4, params.lead = kLeadByPanels[cut.panels - 1];
  } else {
    params.prefetchers = Tile::kRows > 32 ? 1 : cut.panels > 4 ? 4 : cut.panels == 2 ? 2 : 3;
    params.lead = 84 * 1024 / layout.slot_bytes;
  }
  for (int i = 0; i < Tile::kOctets; i += cut.ways) params.octets_of_first_way |= 1 << i;
  params.c = static_cast<uint16_t*>(p.c);
  params.epilogue = Tile::Epilogue::params(p);
  if constexpr (Tile::kTokensByTma) {
    params.tokens = Boxes<Tile>::tokens_map(p);
  } else {
    params.tokens = static_cast<const uint4*>(p.a.data);
  }
  for (int i = 0; i < Tile::kProducts; ++i) {
    params.weights[i] = i ? p.b2 : p.b1;
    params.codes[i] = Boxes<Tile>::codes_map(p, params.weights[i]);
    params.scales[i] = Boxes<Tile>::scales_map(p, params.weights[i]);
  }
  return make_plan(few_tokens_kernel<Tile>, params, tile_count<Tile>(p, cut) * cut.splits,
                   cut.splits, (1 + cut.consumers()) * kWarpgroupThreads, kSharedCapacityBytes);
}

// A cluster cannot span two of the GPU's groups of SMs, so larger ones leave some SMs unused.
template <class Tile>
int clusters_at_once(u32 splits) {
  const void* kernel = reinterpret_cast<const void*>(few_tokens_kernel<Tile>);
  allow_shared_memory(Plan{kernel, splits, splits, kWarpgroupThreads, kSharedCapacityBytes});
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {splits, 1, 1};
  const cudaLaunchConfig_t launch{splits, kWarpgroupThreads, kSharedCapacityBytes, {}, &cluster, 1};
  int count;
  NVFP4_CHECK_CUDA(cudaOccupancyMaxActiveClusters(&count, kernel, &launch));
  return count;
}

template <class Tile>
Estimate best_cut(const typename Tile::Op::Problem& p, const Gpu& gpu) {
  if (p.m > Tile::kTokens || p.n % 32) return {};  // TMA sees the rows in quarters of a block.
  Estimate best;
  for (u32 splits : {1, 2, 3, 4, 5, 8}) {
    if (splits > std::min(ceil_div(p.k, kStageK), gpu.sms)) break;
    const int resident = splits > 2 ? clusters_at_once<Tile>(splits) : gpu.sms / splits;
    for (u32 panels = 1; panels <= Tile::kMostConsumers; ++panels) {
      for (Cut cut{panels, 1, splits}; cut.ways <= kMostWays; ++cut.ways) {
        const int64_t tiles = tile_count<Tile>(p, cut);
        if (!lay_out<Tile>(cut).slots || (splits > 2 && tiles > resident)) continue;
        const double us = microseconds<Tile>(p, cut, (tiles - 1) / resident + 1);
        if (us < best.us) best = {us, cut.packed()};
      }
    }
  }
  return best;
}

// For up to kTokens tokens. The lowest tiles have a second instance, for up to four consumers.
template <class Op, int kTokens>
Config<typename Op::Problem> config(std::string_view name) {
  using Any = TileConfig<Op, kTokens, kTokens <= 16 ? 7 : kTokens <= 32 ? 5 : 4>;
  using Roomy = std::conditional_t<kTokens <= 16, TileConfig<Op, kTokens, 4>, Any>;
  return {name, best_cut<Any>, [](auto& p, auto& /*gpu*/, int variant) {
            const Cut cut = Cut::of(variant);
            return cut.consumers() <= 4 ? plan_cut<Roomy>(p, cut) : plan_cut<Any>(p, cut);
          }};
}

}  // namespace nvfp4::sm90_few
