// Quantises the rows of each run for its expert: the tokens, and later any hidden values that the
// first product could not encode itself. A few CTAs share a run, and each takes a row at a time.
#pragma once

#include "host/config.h"
#include "kernels/quantize/by_token.cuh"
#include "orders/run_scales.h"

namespace nvfp4::experts {

inline constexpr int kMostGatherThreads = 512;  // With twice as many, it spills on Hopper.

struct GatherParams {
  const void* x;
  int64_t x_stride;
  int k;
  Routing routing;
  Run* listed;                   // Gets the runs, in the order of their scales. It may be null.
  const float *fixed1, *fixed2;  // Each expert's, as for by_token. The first may be null.
  bool skips_fixed;              // The rows that have a fixed factor are encoded already.
  int scale_pitch;               // See run_scales.h. With 0, a row's scales lie in that same row.
  EncodedTokens to;
  int height, ctas_per_run;  // plan_gather sets these.
};

// Tiles come out most even if the longest runs go first. But the runs of one expert find its
// weights in L2 only as neighbours, so where one is full, only a few are sorted.
inline constexpr int kFewRuns = 16, kMostRunsToSort = 256;

__device__ inline int place_in_list(const Run* runs, int count, int index, int height) {
  if (count > kMostRunsToSort) return index;
  const int own_rows = runs[index].rows;
  int before = 0, full = 0;
#pragma unroll
  for (int first = 0; first < kMostRunsToSort; first += 32) {
    const int other = first + threadIdx.x % 32, rows = other < count ? runs[other].rows : 0;
    before += rows > own_rows || (rows == own_rows && other < index);
    full |= rows == height;
  }
  return count > kFewRuns && __any_sync(~0u, full) ? index : __reduce_add_sync(~0u, before);
}

template <class Pair>
__global__ void __launch_bounds__(kMostGatherThreads) gather_kernel(const GatherParams p) {
  const int index = blockIdx.x / p.ctas_per_run, slot = blockIdx.x % p.ctas_per_run;
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  const int count = *p.routing.run_count;
  if (index >= count) return;
  const Run run = p.routing.runs[index];
  const int place = p.listed ? place_in_list(p.routing.runs, count, index, p.height) : index;
  if (p.listed && slot == 0 && threadIdx.x == 0) p.listed[place] = run;

  const float fixed = fmaxf(p.fixed1 ? p.fixed1[run.expert] : 0, p.fixed2[run.expert]);
  const int first_scale_row = p.scale_pitch ? place * p.scale_pitch : run.first;
  const int begin = p.skips_fixed && fixed > 0 ? run.rows : 0;
  const int end = p.scale_pitch ? padded_run_rows(run.rows) : run.rows;
#pragma unroll 1
  for (int i = begin + slot; i < end; i += p.ctas_per_run) {
    const by_token::RowScales scales(p.to.scales, first_scale_row + i, p.k);
    if (i >= run.rows) {
      scales.clear();
      continue;
    }
    const int row = run.first + i, source = p.routing.sources ? p.routing.sources[row] : row;
    by_token::quantize_row<Pair>(
        static_cast<const char*>(p.x) + source * p.x_stride, p.k, [&] { return fixed; }, p.to.codes,
        p.to.row_factors, row, scales);
    __syncthreads();  // The next row takes the shared memory in which this one found its factor.
  }
}

// The likely runs get about as many CTAs as the GPU holds at once.
template <class P>
Plan plan_gather(GatherParams params, const P& p, int height, const Gpu& gpu) {
  constexpr int kThreadsPerSm = 1024;
  const int threads = std::min(32 * ceil_div(params.k / kGroupK, 64), kMostGatherThreads);
  const int resident = gpu.sms * std::min(kThreadsPerSm / threads, 16);
  params.height = height;
  params.ctas_per_run = std::clamp(resident / p.likely_runs(height), 1, std::min(height, 32));
  const bool bfloat16 = p.output_type == FloatType::kBfloat16;
  return make_plan(bfloat16 ? gather_kernel<__nv_bfloat162> : gather_kernel<__half2>, params,
                   int64_t{p.most_runs(height)} * params.ctas_per_run, 1, threads, 0);
}

}  // namespace nvfp4::experts
