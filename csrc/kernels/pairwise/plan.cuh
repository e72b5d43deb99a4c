// Which layers the pairwise kernel takes, and how it is launched.
#pragma once

#include <utility>

#include "host/config.h"
#include "kernels/experts/workspace.h"
#include "kernels/pairwise/kernel.cuh"

namespace nvfp4::pairwise {

// How a product falls into items and terms.
template <class P>
struct Work {
  u32 stages, rows;
  int64_t terms, items;  // An item has so many terms.

  Work(const Problem& p, const ExpertsCall& call)
      : stages(ceil_div(p.k, kStageK)),
        rows(P::kDown ? call.tokens : p.m),
        terms(int64_t{stages} * (P::kDown ? call.top : 1)),
        items(int64_t{rows} * ceil_div(p.n, kScaleBlockRows) * (P::Epilogue::kGated ? 16 : 8)) {}
};

// A term takes more instructions here than in the portable kernel. On an H200 that outweighs the
// launch saved once an SM has more terms than a CTA holds.
template <class P>
bool suits(const Problem& p, const ExpertsCall& call, const Gpu& gpu) {
  const Work<P> work(p, call);
  // The feed has 32 bits for 128 rows, and a Divisor 31 for a term's number.
  if ((p.b1.row_stride_bytes | p.b2.row_stride_bytes) >> 25) return false;
  if (work.terms > kMostTerms || work.items * work.terms >= 1 << 24) return false;
  const int64_t likely_items = work.items * call.experts / call.all_experts;
  return likely_items <= kMostTerms / work.terms * gpu.sms;
}

template <class P>
Plan plan(ScaledProblem p, const ExpertsCall& call, const Gpu& gpu) {
  const Work<P> work(p, call);
  // Even SMs with no item get a CTA. Otherwise the next launch would put two of its own on each.
  const int room = std::min<int>(kMostTerms / work.terms, kMostItems);
  const int ctas = gpu.sms * ceil_div(work.items, gpu.sms * room);
  const Factor first = std::exchange(p.alpha1, {}), second = std::exchange(p.alpha2, {});
  if (P::kDown) p.c = call.out;
  const typename P::Params params{
      p,
      experts::ids_of(call),
      {first.on_device, second.on_device},
      {call.weights, call.weight_type},
      Divisor(work.stages),
      Divisor(p.m),
      Divisor(call.top),
      Divisor(work.rows),
      u32(work.terms),
      u32(work.items / ctas),
      u32(work.items % ctas),
      P::Epilogue::params(p),
  };
  return make_plan(pairwise_kernel<P>, params, ctas, 1, kThreads, sizeof(Shared));
}

}  // namespace nvfp4::pairwise
