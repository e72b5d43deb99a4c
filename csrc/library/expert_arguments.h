// The arguments of the experts operator, as arguments.h has those of the others.
#pragma once

#include "library/arguments.h"
#include "library/experts/layer.h"

namespace nvfp4::checks {

struct ExpertsCall {
  struct Stack {
    TensorView codes, scales, factors;
  };

  TensorView x, expert_ids, weights;
  Stack gate, up, down;
  int64_t first_expert;
  std::string_view activation;
  std::optional<double> limit;
};

// `names` are those of the codes, the scales and the factors.
inline Projection checked_stack(const char* const (&names)[3], const ExpertsCall::Stack& stack,
                                const TensorView& x, int experts, int rows, int k,
                                const char* axes) {
  const auto& [codes, scales, factors] = stack;
  const int64_t scale_bytes = blocked_scale_bytes(rows, k);
  require_device(names[0], codes, "x", x);
  require_dtype_of(names[0], codes, kCodeDtypes);
  require_shape(names[0], codes, {experts, rows, k / 2}, axes);
  require_device(names[1], scales, "x", x);
  require_dtype_of(names[1], scales, kScaleDtypes);
  require_shape(names[1], scales, {experts, scale_bytes}, "(E, blocked)");
  require_device(names[2], factors, "x", x);
  require_dtype(names[2], factors, "float32");
  require_shape(names[2], factors, {experts}, "(E)");

  TensorView batched = codes;  // An Operand's batches are its last axis.
  std::rotate(batched.sizes, batched.sizes + 1, batched.sizes + 3);
  std::rotate(batched.strides, batched.strides + 1, batched.strides + 3);
  Operand weights = checked_codes(names[0], batched);
  require_aligned(names[1], scales);
  weights.scales = checked_dense(names[1], scales);
  weights.scales_batch_stride_bytes = scale_bytes;
  return {weights, static_cast<const float*>(checked_dense(names[2], factors))};
}

// Fills in all but the output's address. Any size may be zero.
inline ExpertLayer checked_experts(const ExpertsCall& call) {
  const TensorView &x = call.x, &ids = call.expert_ids, &gate = call.gate.codes;
  const Activations tokens = checked_tokens(x, 64);
  ExpertLayer layer{};
  layer.tokens = tokens.rows, layer.k = tokens.k;
  layer.x = tokens.data, layer.x_row_stride_bytes = tokens.row_stride_bytes;

  require_device("expert_ids", ids, "x", x);
  require_dtype_of("expert_ids", ids, {"int64", "int32"});
  require_rank("expert_ids", ids, 2, "(T, top)");
  require_shape("expert_ids", ids, {layer.tokens, ids.sizes[1]}, "(T, top)");
  checked_size("expert_ids", "T * top", element_count(ids));
  layer.top = checked_size("expert_ids", "top", ids.sizes[1]);
  layer.expert_ids = checked_dense("expert_ids", ids);
  layer.ids_are_int64 = ids.dtype == std::string_view("int64");

  require_device("weights", call.weights, "x", x);
  require_dtype_of("weights", call.weights, {"float32", "float16", "bfloat16"});
  require_shape("weights", call.weights, {layer.tokens, layer.top}, "(T, top)");
  layer.weights = checked_dense("weights", call.weights);
  const std::string_view dtype = call.weights.dtype;
  layer.weight_type = dtype == "float32"   ? WeightType::kFloat32
                      : dtype == "float16" ? WeightType::kFloat16
                                           : WeightType::kBfloat16;

  require(call.first_expert >= 0 && call.first_expert <= kMaxSize,
          "first_expert must be from 0 to ", kMaxSize, ", but is ", call.first_expert);
  layer.first_expert = static_cast<int>(call.first_expert);

  require_device("gate", gate, "x", x);
  require_rank("gate", gate, 3, "(E, N, K/2)");
  const int e = layer.experts = checked_size("gate", "E", gate.sizes[0]);
  const int n = layer.n = checked_size("gate", "N", gate.sizes[1], 64), k = layer.k;
  layer.gate =
      checked_stack({"gate", "gate_scales", "gate_factors"}, call.gate, x, e, n, k, "(E, N, K/2)");
  layer.up = checked_stack({"up", "up_scales", "up_factors"}, call.up, x, e, n, k, "(E, N, K/2)");
  layer.down =
      checked_stack({"down", "down_scales", "down_factors"}, call.down, x, e, k, n, "(E, K, N/2)");
  layer.activation = checked_gate(call.activation);
  layer.limit = checked_limit(call.limit);
  return layer;
}

}  // namespace nvfp4::checks
