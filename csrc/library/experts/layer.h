// One call of a whole expert layer, after its arguments have been checked.
#pragma once

#include <array>

#include "library/operation.h"

namespace nvfp4 {

inline constexpr int kMostExperts = 2048;  // Their counts must fit the routing's shared memory.

// One projection of every expert. The operand's batches are the experts.
struct Projection {
  Operand weights;
  const float* factors;  // One for each expert.
};

enum class WeightType : int { kFloat32, kFloat16, kBfloat16 };

// out[t] = the sum over j, in order and in fp32, of weights[t, j] * mlp(expert_ids[t, j])(x[t]).
// The hidden values are rounded to x's type, and the sum once more at the end.
struct ExpertLayer {
  int tokens, top, experts, k, n;  // All positive. k and n are multiples of 64.
  int first_expert;  // An id outside [first_expert, first_expert + experts) adds nothing.
  const void* x;     // (tokens, k). Its address and stride are multiples of 16 bytes.
  int64_t x_row_stride_bytes;
  const void* expert_ids;  // Dense (tokens, top), of int32 or int64.
  bool ids_are_int64;
  const void* weights;  // Dense (tokens, top).
  WeightType weight_type;
  Projection gate, up, down;  // (n, k), (n, k) and (k, n).
  Gate activation = Gate::kSilu;
  float limit = INFINITY;
  void* out;  // Dense (tokens, k), of x's type, at a multiple of 16 bytes.
};

// To be enqueued in order, each with its own workspace if it asks for one. Some may be empty.
using ExpertPlans = std::array<Plan, 4>;

// experts.cu exports these, for -DNVFP4_ACTIVATIONS=Float16 or Bfloat16. `workspace` holds
// anything, starts at a multiple of 256 bytes and serves all the plans. An empty `config` asks for
// the best.
#pragma GCC visibility push(default)
extern "C" int64_t nvfp4_experts_workspace(const ExpertLayer& layer);
extern "C" void nvfp4_plan_experts(const ExpertLayer& layer, void* workspace, const char* config,
                                   ExpertPlans& plans);
#pragma GCC visibility pop

}  // namespace nvfp4
