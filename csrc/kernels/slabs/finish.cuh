// Takes a block of fp32 sums through an epilogue to c.
#pragma once

#include "core/divisor.cuh"
#include "core/scaled_problem.h"
#include "host/calls.h"
#include "host/plan.h"
#include "ptx/cluster.cuh"

namespace nvfp4::slabs {

template <class Epilogue>
struct FinishParams {
  Slab slab;
  int n;
  Divisor ctas_across;
  typename Epilogue::Params epilogue;
};

// A thread takes four columns of so many rows.
inline constexpr int kFinishThreads = 128, kFinishRows = 4;

template <class Tokens, class Epilogue>
__global__ void __launch_bounds__(kFinishThreads)
    finish_kernel(const __grid_constant__ FinishParams<Epilogue> p) {
  constexpr int kSides = 1 + Epilogue::kGated;
  const Slab& slab = p.slab;
  const uint32_t down = p.ctas_across.quotient(blockIdx.x), top = down * kFinishRows;
  const uint32_t column =
      ((blockIdx.x - down * p.ctas_across.value) * kFinishThreads + threadIdx.x) * 4;
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  if (column >= slab.columns) return;

  float4 sums[kFinishRows][kSides];
#pragma unroll
  for (int i = 0; i < kFinishRows * kSides; ++i) {
    const uint64_t line = uint64_t{min(top + i / kSides, slab.rows - 1)} * kSides + i % kSides;
    sums[i / kSides][i % kSides] =
        *reinterpret_cast<const float4*>(slab.sums + line * slab.columns + column);
  }
  const Epilogue e(p.epilogue, Tokens::kSumScale, 0);
  const auto row = e.row(0);  // 16-bit tokens have no factors of their own.
  float values[kFinishRows][4];
#pragma unroll
  for (int i = 0; i < kFinishRows; ++i) {
    float* first = &sums[i][0].x;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if constexpr (Epilogue::kGated) {
        if (j % 2 == 0) e.early(first[j], first[j + 1], row, row);
        values[i][j] = e.combine(first[j], (&sums[i][1].x)[j], row);
      } else {
        values[i][j] = e.finish(first[j], row, e.column(slab.first_column + column + j));
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kFinishRows; ++i) {
    if (top + i < slab.rows)
      e.store(static_cast<uint16_t*>(slab.out) + uint64_t{top + i} * p.n + column, values[i]);
  }
}

template <class Tokens, class Epilogue>
Plan plan_finish(const ScaledProblem& p, const Slab& slab) {
  const int across = ceil_div(slab.columns, 4 * kFinishThreads);
  const FinishParams<Epilogue> params{slab, p.n, Divisor(across), Epilogue::params(p)};
  return make_plan(finish_kernel<Tokens, Epilogue>, params,
                   int64_t{across} * ceil_div(slab.rows, kFinishRows), 1, kFinishThreads, 0);
}

}  // namespace nvfp4::slabs
