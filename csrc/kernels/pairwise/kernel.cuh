// The pairwise kernel: a small expert layer in two launches, with no sort and no separate sum.
//
// It has the portable kernel's units and decode. But each MMA serves one pair of a token and an
// expert, so a warp needs few registers, and the CTAs of two launches fit an SM together.
//
//   term   one stage of one unit, times one pair's input. A CTA's warps take its terms in turn
//   item   the terms that add up to one unit's outputs: a pair's stages, or in down those of all
//          a token's pairs, in the router's order. A CTA has whole items
//
// The first product lets down start only after it has waited for all earlier work. So down reads
// the router's choices and requests its weights at once, and waits only for the hidden values.
//
//   barrier             who arrives and waits   what is then safe
//   cp.async's groups   a warp                  reading the older of its two requests
//   the CTA's           all                     adding up the terms
#pragma once

#include "kernels/experts/early_reads.cuh"
#include "kernels/pairwise/multiply.cuh"
#include "kernels/pairwise/output.cuh"
#include "kernels/pairwise/terms.cuh"
#include "kernels/portable/kernel.cuh"

namespace nvfp4::pairwise {

template <class P>
__global__ void __launch_bounds__(kThreads, 2)
    pairwise_kernel(const __grid_constant__ typename P::Params params) {
  extern __shared__ __align__(128) uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const u32 warp = ptx::warp_index();
  const u32 first_item = blockIdx.x * params.items + min(blockIdx.x, params.wider);
  const u32 items = params.items + (blockIdx.x < params.wider);
  const Output<P> output(params, first_item, items, shared.terms);

  // Lane i prepares the warp's ith term.
  const u32 own = lane() * kWarps + warp;
  const bool has_term = own < items * params.terms;
  const Place place = locate<P>(params, first_item * params.terms + own);
  if (has_term) shared.terms[own].sources = sources_at<P>(params, place);
  if constexpr (P::kDown) {
    ptx::griddepcontrol_launch_dependents();
    experts::begin_early_reads();
  } else {
    ptx::griddepcontrol_wait();
  }
  const int expert = params.ids.expert(place.pair);
  Factors factors = {};
  if (has_term && expert >= 0) {
    move_to_expert(shared.terms[own].sources, params.p, expert);
    for (int i = 0; i <= P::Epilogue::kGated; ++i) factors.sides[i] = params.factors[i][expert];
    if (P::kDown) factors.weight = params.weights.of(place.pair);
  } else if (has_term) {
    for (float2& sum : shared.terms[own].sums) sum = {};
  }
  __syncwarp();

  const Queue queue{__ballot_sync(~0u, has_term && expert >= 0)};
  const Feed feed{params.p, shared.terms + warp};
  Buffers& buffers = shared.warps[warp];
  uint4 token;
  if constexpr (P::kDown) {
    feed.request_weights(queue, buffers.units[0]);
    feed.request_weights(queue.rest(), buffers.units[1]);
    ptx::griddepcontrol_wait();
    token = feed.load_token(queue);
  } else {
    // A warp asks for twice the weights that it does in the portable kernel, so skips every other
    // turn.
    portable::wait_for_turn(warp / 4 * 8);
    feed.request_weights(queue, buffers.units[0]);
    token = feed.load_token(queue);
    feed.request_weights(queue.rest(), buffers.units[1]);
    // Any sooner, and down's weights would come ahead of some that are needed first.
    ptx::griddepcontrol_launch_dependents();
  }
  multiply<P>(feed, buffers, queue, token, factors);
  __syncthreads();
  output.store();
}

}  // namespace nvfp4::pairwise
