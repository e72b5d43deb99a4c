// The calls of host/interface.h. The library's calls.py has the same structs.
//
// Each starts with what changes from one call to the next, and ends with what a decision rests on.
// All sizes are positive, and strides are in bytes.
#pragma once

#include "core/scaled_problem.h"

namespace nvfp4 {

// See ScaledProblem. With no gate, b2 and all that goes with it are null.
struct ProductCall {
  const void *a, *b1, *b2, *sfa, *sfb1, *sfb2;
  const float *alpha1, *alpha2, *row_factors;
  const void* bias;
  void* c;
  double value1, value2;

  int64_t a_stride, b1_stride, b2_stride;
  int m, n, k;
  FloatType output_type;
  Activation activation;
  float limit;
  int alpha_by_column;
};

// One step of a product whose sums another library computes, for `columns` of c from first_column,
// a multiple of 128. It has two sides if it has a gate.
//
// With no sums, it decodes those columns' weights into a dense (sides, columns, k) at `out`.
// Otherwise it turns dense (rows, sides, columns) sums into the block of c that starts at `out`.
struct Slab {
  const float* sums;
  void* out;
  int first_column, columns, rows, sides;
};

struct SlabCall {
  Slab slab;
  ProductCall product;
};

// A gated product whose c, of output_type, is not stored but quantised under *next_factor.
struct QuantizedProductCall {
  const float* next_factor;
  EncodedTokens to;
  ProductCall product;
};

// One projection of every expert. Its scales and factors are dense.
struct ExpertWeights {
  const void *codes, *scales;
  const float* factors;
};

struct ExpertStrides {
  int64_t row, expert;
};

// out[t] = the sum over j, in order and in fp32, of weights[t, j] * mlp(expert_ids[t, j])(x[t]).
// The hidden values are rounded to x's type, and the sum once more at the end.
struct ExpertsCall {
  const void *x, *expert_ids, *weights;  // (tokens, k), and two dense (tokens, top).
  ExpertWeights gate, up, down;          // (n, k), (n, k) and (k, n). There may be no gate.
  void* out;                             // Dense (tokens, k), of x's type.

  int64_t x_stride;
  ExpertStrides gate_strides, up_strides, down_strides;
  int tokens, top, k, n;
  int first_expert, experts;  // Any other id adds nothing.
  int all_experts;            // Those among which the router chooses, here or not.
  int ids_are_int64;
  FloatType x_type, weight_type;
  Activation activation;
  float limit;
};

// The same, with each product's input quantised first. These are each expert's fixed factors for
// that, as in QuantizeCall. There may be no gate.
struct QuantizedExpertsCall {
  const float *gate_input, *up_input, *down_input;
  ExpertsCall layer;
};

// Writes dense `codes` and blocked `scales`, their padding as zeros.
//
// With no row_factors, all rows have the factor *factor1 * value. Otherwise each row's is written
// there: the larger of *factor1 and *factor2 if it is positive, and else the row's own.
struct QuantizeCall {
  const void* x;
  const float *factor1, *factor2;  // Either may be null.
  void *codes, *scales;
  float* row_factors;
  double value;

  int64_t x_stride;
  int rows, k;  // k may be zero.
  FloatType x_type;
};

}  // namespace nvfp4
