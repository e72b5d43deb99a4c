// Sorts the pairs of a token and an expert by expert, and cuts each expert's rows into runs.
//
// It is a counting sort. Every CTA counts all the pairs, so that none need wait for another, and
// then places its own, a slice for each warp. The sort is stable, so a pair always gets the same
// row.
#pragma once

#include <algorithm>

#include "core/divisor.cuh"
#include "core/format.h"
#include "host/plan.h"
#include "kernels/experts/workspace.h"
#include "ptx/cluster.cuh"

namespace nvfp4::experts {

struct RouteParams {
  ExpertIds ids;
  int pairs, slices, slice_shift;  // A CTA has so many slices of 2^slice_shift pairs.
  Divisor top, height;
  Run* runs;
  int *run_count, *sources, *rows;
};

// An expert has a count of the pairs before a CTA's slices, in each of them, and after them.
inline constexpr int kMostCounts = 3 * kMostExperts, kMostSlices = 8;
inline constexpr unsigned kWholeWarp = 0xffffffff;

__device__ inline void count_pairs(const RouteParams& p, int* counts) {
  constexpr int kAtOnce = 8;  // Loads in flight.
  for (int first = threadIdx.x; first < p.pairs; first += kAtOnce * blockDim.x) {
    int experts[kAtOnce];
    for (int i = 0; i < kAtOnce; ++i)
      experts[i] = p.ids.expert(min(first + i * blockDim.x, p.pairs - 1));
    for (int i = 0; i < kAtOnce; ++i) {
      const int pair = first + i * blockDim.x,
                slice = (pair >> p.slice_shift) - blockIdx.x * p.slices;
      if (pair >= p.pairs || experts[i] < 0) continue;
      atomicAdd(&counts[(min(max(slice, -1), p.slices) + 1) * p.ids.experts + experts[i]], 1);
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

// Turns each count into the row of the first pair that it counts. The first CTA writes the runs.
__device__ inline void place_experts(const RouteParams& p, int* counts) {
  const int experts = p.ids.experts, height = p.height.value, each = ceil_div(experts, blockDim.x);
  const int begin = threadIdx.x * each, end = min(begin + each, experts);
  int2 own = {};  // Rows, and runs.
  for (int expert = begin; expert < end; ++expert) {
    int rows = 0;
    for (int i = 0; i < p.slices + 2; ++i) rows += counts[i * experts + expert];
    own = {own.x + rows, own.y + int(p.height.quotient(rows + height - 1))};
  }
  auto [row, run] = sum_of_earlier(own);
  for (int expert = begin; expert < end; ++expert) {
    int first = row;
    for (int i = 0; i < p.slices + 2; ++i) {
      const int count = counts[i * experts + expert];
      counts[i * experts + expert] = row;
      row += count;
    }
    for (; blockIdx.x == 0 && first < row; first += height) {
      p.runs[run++] = {expert, first, min(row - first, height)};
    }
  }
  if (blockIdx.x == 0 && threadIdx.x == blockDim.x - 1) *p.run_count = run;
}

// `next_rows` has, for each expert, the row of its next pair in this slice.
__device__ inline void place_pairs(const RouteParams& p, int slice, int* next_rows) {
  const int lane = threadIdx.x % 32, end = min((slice + 1) << p.slice_shift, p.pairs);
  for (int first = slice << p.slice_shift; first < end; first += 32) {
    const int pair = first + lane, expert = pair < end ? p.ids.expert(pair) : -1;
    const uint32_t same = lanes_sharing(expert, p.ids.experts);
    const int row = expert < 0 ? -1 : next_rows[expert] + __popc(same & ((1u << lane) - 1));
    __syncwarp();
    if (pair < end) p.rows[pair] = row;
    if (expert >= 0) p.sources[row] = p.top.quotient(pair);
    if (expert >= 0 && same >> lane == 1) next_rows[expert] = row + 1;
    __syncwarp();
  }
}

static __global__ void __launch_bounds__(1024) route_kernel(const RouteParams p) {
  extern __shared__ int counts[];
  const int warp = ptx::warp_index(), experts = p.ids.experts;
  for (int i = threadIdx.x; i < (p.slices + 2) * experts; i += blockDim.x) counts[i] = 0;
  __syncthreads();
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();  // After the wait: see early_reads.cuh.
  count_pairs(p, counts);
  __syncthreads();
  place_experts(p, counts);
  __syncthreads();
  if (warp < p.slices) place_pairs(p, blockIdx.x * p.slices + warp, counts + (warp + 1) * experts);
}

inline Plan plan_route(const ExpertsCall& call, const Workspace& w, int height) {
  constexpr int kMostCtas = 64;
  const int pairs = call.tokens * call.top;
  const int slices = std::min({ceil_div(pairs, 32), kMostCounts / call.experts - 2, kMostSlices});
  int shift = 5;
  while (ceil_div(pairs, slices << shift) > kMostCtas) ++shift;
  const int warps = std::clamp(ceil_div(std::max(call.experts, pairs / 4), 32), slices, 32);
  const RouteParams params{ids_of(call),    pairs,  slices,      shift,     Divisor(call.top),
                           Divisor(height), w.runs, w.run_count, w.sources, w.rows};
  return make_plan(route_kernel, params, ceil_div(pairs, slices << shift), 1, 32 * warps,
                   kMostCounts * sizeof(int));
}

}  // namespace nvfp4::experts
