// 16-bit activations on Hopper. They need no decode, but wgmma must see them and the weights in one
// order of K. It is cheaper to reorder the activations, until a CTA has all 128 rows to itself:
// then shared memory has not the bandwidth, and the weights are reordered instead.
#pragma once

#include "library/sm90/direct.cuh"
#include "library/sm90/staged.cuh"

namespace nvfp4::sm90 {

template <int kRows, int kStages, class Activations>
struct SourceOfA<kRows, kStages, Activations, false>
    : std::conditional_t<kRows == 128, DirectActivations<typename Activations::Decode>,
                         StagedActivations<kRows, Activations>> {};

}  // namespace nvfp4::sm90
