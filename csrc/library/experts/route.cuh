// Sorts the pairs of a token and an expert by expert, and cuts each expert's rows into runs.
//
// One CTA does it, by counting. Each warp takes a slice of the pairs, and the sort is stable, so a
// pair has the same row in every run of the program.
#pragma once

#include <algorithm>

#include "core/divisor.cuh"
#include "core/format.h"
#include "library/experts/layer.h"
#include "ptx/cluster.cuh"

namespace nvfp4::experts {

struct RouteParams {
  const void* ids;
  bool ids_are_int64;
  int pairs, first_expert, experts;
  int slices, slice_pairs;
  Divisor top, height;
  Run* runs;
  int *run_count, *sources;  // As in Routing.
  int* rows;                 // For each pair its row, or -1 if its expert is not here.
};

inline constexpr int kMostCounts = 11 * 1024;  // One for each slice and expert, in under 48 KB.
inline constexpr int kIdsAtOnce = 8;           // A lane's loads in flight.
inline constexpr unsigned kWholeWarp = 0xffffffff;
static_assert(kMostExperts <= kMostCounts);

// Calls visit(pair, expert) in every lane, 32 pairs at a time. An expert that is not here is -1.
template <class Visit>
__device__ void for_each_pair(const RouteParams& p, int slice, Visit visit) {
  const int begin = min(slice, p.slices) * p.slice_pairs, end = min(begin + p.slice_pairs, p.pairs);
  for (int first = begin; first < end; first += 32 * kIdsAtOnce) {
    int64_t ids[kIdsAtOnce];
    for (int i = 0; i < kIdsAtOnce; ++i) {
      const int pair = min(first + 32 * i + threadIdx.x % 32, end - 1);
      ids[i] = p.ids_are_int64 ? static_cast<const int64_t*>(p.ids)[pair]
                               : static_cast<const int32_t*>(p.ids)[pair];
    }
#pragma unroll
    for (int i = 0; i < kIdsAtOnce; ++i) {
      if (first + 32 * i >= end) break;
      const int pair = first + 32 * i + threadIdx.x % 32;
      const uint64_t expert = uint64_t(ids[i]) - p.first_expert;
      visit(pair, pair < end && expert < p.experts ? int(expert) : -1);
    }
  }
}

// The lanes that hold the same expert as this one, found a bit at a time.
__device__ inline uint32_t lanes_sharing(int expert, int experts) {
  uint32_t same = __ballot_sync(kWholeWarp, expert >= 0);
  for (int bit = 1; bit < experts; bit *= 2) {
    const uint32_t ones = __ballot_sync(kWholeWarp, expert & bit);
    same &= expert & bit ? ones : ~ones;
  }
  return same;
}

// The sum of `own` over all earlier threads of the CTA.
__device__ inline int2 sum_of_earlier(int2 own) {
  __shared__ int2 warp_totals[32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int2 sum = own;
  for (int distance = 1; distance < 32; distance *= 2) {
    const int x = __shfl_up_sync(kWholeWarp, sum.x, distance);
    const int y = __shfl_up_sync(kWholeWarp, sum.y, distance);
    if (lane >= distance) sum = {sum.x + x, sum.y + y};
  }
  if (lane == 31) warp_totals[warp] = sum;
  __syncthreads();
  const int2 earlier = lane < warp ? warp_totals[lane] : int2{};
  return {sum.x - own.x + __reduce_add_sync(kWholeWarp, earlier.x),
          sum.y - own.y + __reduce_add_sync(kWholeWarp, earlier.y)};
}

// Writes the runs, and turns each count into the row of the first pair that it counts.
__device__ inline void place_experts(const RouteParams& p, int* counts) {
  const int each = ceil_div(p.experts, blockDim.x);
  const int begin = threadIdx.x * each, end = min(begin + each, p.experts);
  int2 own = {};  // Rows, and runs.
  for (int expert = begin; expert < end; ++expert) {
    int rows = 0;
    for (int slice = 0; slice < p.slices; ++slice) rows += counts[slice * p.experts + expert];
    own = {own.x + rows, own.y + int(p.height.quotient(rows + p.height.value - 1))};
  }
  auto [row, run] = sum_of_earlier(own);
  for (int expert = begin; expert < end; ++expert) {
    int first = row;
    for (int slice = 0; slice < p.slices; ++slice) {
      const int count = counts[slice * p.experts + expert];
      counts[slice * p.experts + expert] = row;
      row += count;
    }
    for (; first < row; first += p.height.value) {
      p.runs[run++] = {expert, first, min(row - first, int(p.height.value))};
    }
  }
  if (threadIdx.x == blockDim.x - 1) *p.run_count = run;
}

static __global__ void __launch_bounds__(1024) route_kernel(const RouteParams p) {
  __shared__ int counts[kMostCounts];
  const int slice = ptx::warp_index(), lane = threadIdx.x % 32;
  ptx::griddepcontrol_launch_dependents();
  for (int i = threadIdx.x; i < p.slices * p.experts; i += blockDim.x) counts[i] = 0;
  __syncthreads();
  ptx::griddepcontrol_wait();

  for_each_pair(p, slice, [&](int, int expert) {
    if (expert >= 0) atomicAdd(&counts[slice * p.experts + expert], 1);
  });
  __syncthreads();
  place_experts(p, counts);
  __syncthreads();
  for_each_pair(p, slice, [&](int pair, int expert) {
    const uint32_t same = lanes_sharing(expert, p.experts);
    int* next_row = &counts[slice * p.experts + max(expert, 0)];
    const int row = expert < 0 ? -1 : *next_row + __popc(same & ((1u << lane) - 1));
    __syncwarp();
    if (pair < p.pairs) p.rows[pair] = row;
    if (expert >= 0) p.sources[row] = p.top.quotient(pair);
    if (expert >= 0 && same >> lane == 1) *next_row = row + 1;
    __syncwarp();
  });
}

inline Plan plan_route(const ExpertLayer& layer, int height, Run* runs, int* run_count,
                       int* sources, int* rows) {
  const int pairs = layer.tokens * layer.top, warps_of_pairs = ceil_div(pairs, 32);
  const int slices = std::min({warps_of_pairs, kMostCounts / layer.experts, 32});
  const int warps = std::clamp(ceil_div(layer.experts, 32), slices, 32);
  const RouteParams params{layer.expert_ids,
                           layer.ids_are_int64,
                           pairs,
                           layer.first_expert,
                           layer.experts,
                           slices,
                           32 * ceil_div(warps_of_pairs, slices),
                           Divisor(layer.top),
                           Divisor(height),
                           runs,
                           run_count,
                           sources,
                           rows};
  return make_plan(route_kernel, params, 1, 1, 32 * warps, 0);
}

}  // namespace nvfp4::experts
