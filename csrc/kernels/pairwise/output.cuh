// From the terms' sums to c. Eight threads add up an item's terms, in their order.
#pragma once

#include "kernels/pairwise/tile.cuh"

namespace nvfp4::pairwise {

template <class P>
class Output {
 public:
  __device__ Output(const typename P::Params& params, u32 first_item, u32 items, const Term* terms)
      : params_(params), terms_(terms + threadIdx.x / 8 * params.terms) {
    const u32 item = first_item + threadIdx.x / 8, unit = params.rows.quotient(item);
    const u32 row = item - unit * params.rows.value;
    const u32 column = P::Unit::weight_row(unit, 0, lane() % 8);
    if (threadIdx.x / 8 < items && column < params.p.n) {
      c_ = static_cast<uint16_t*>(params.p.c) + uint64_t{row} * params.p.n + column;
    }
  }

  __device__ void store() const {
    constexpr int kAtOnce = 8;  // Loads in flight.
    if (!c_) return;
    float4 sum = {};  // As an MMA's fragment, with no second token.
    const Term* next = terms_;
#pragma unroll 1
    for (int left = params_.terms; left > 0; left -= kAtOnce, next += kAtOnce) {
      float2 terms[kAtOnce];
      for (int i = 0; i < kAtOnce; ++i) terms[i] = i < left ? next[i].sums[lane() % 8] : float2{};
      for (const float2 term : terms) sum.x += term.x, sum.z += term.y;
    }
    const typename P::Epilogue epilogue(params_.epilogue, /*sum_scale=*/1, /*expert=*/0);
    P::Unit::Output::finish(epilogue, sum, c_, /*row=*/0, /*column=*/0, /*next=*/0);
  }

 private:
  const typename P::Params& params_;
  const Term* terms_;
  uint16_t* c_ = nullptr;  // It stays null if this thread has nothing to store.
};

}  // namespace nvfp4::pairwise
