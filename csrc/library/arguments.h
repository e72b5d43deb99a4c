// Turns the library's arguments into what the planners take, or refuses them.
// nvfp4_dual_gemm/_library/rules.py holds CPU tensors to the same rules, memory layout apart.
#pragma once

#include <optional>

#include "core/rules.h"
#include "library/operation.h"
#include "library/quantize.h"

namespace nvfp4::checks {

using OptionalView = std::optional<TensorView>;
using Dtypes = std::initializer_list<std::string_view>;

inline const Dtypes kCodeDtypes = {"float4_e2m1fn_x2", "uint8"};
inline const Dtypes kScaleDtypes = {"float8_e4m3fn", "uint8"};
inline const Dtypes kHalfDtypes = {"float16", "bfloat16"};

inline bool is_one_of(std::string_view dtype, Dtypes dtypes) {
  return std::count(dtypes.begin(), dtypes.end(), dtype) > 0;
}

inline void require_dtype_of(const char* name, const TensorView& t, Dtypes dtypes) {
  if (is_one_of(t.dtype, dtypes)) return;
  std::string text;
  for (std::string_view dtype : dtypes) (text += text.empty() ? "" : " or ") += dtype;
  fail(name, " must have dtype ", text, ", but has ", t.dtype);
}

inline int64_t element_count(const TensorView& t) {
  int64_t count = 1;
  for (int i = 0; i < std::min(t.rank, kMaxRank); ++i) count *= t.sizes[i];
  return count;
}

// The address of a vector or a matrix that kernels read an element at a time.
inline const void* checked_dense(const char* name, const TensorView& t) {
  require_strides(name, t, t.rank == 1 ? Dims{1} : Dims{t.sizes[1], 1}, "a contiguous tensor");
  require(t.data || is_empty(t), name, " must have memory, but its address is null");
  return t.data;
}

inline Factor checked_factor(const char* name, const OptionalView& t, double value,
                             const char* first_name, const TensorView& first) {
  if (!t) return {nullptr, static_cast<float>(value)};
  require_device(name, *t, first_name, first);
  require_dtype(name, *t, "float32");
  if (t->rank > kMaxRank || element_count(*t) != 1) {
    fail(name, " must have one element, but has shape ", tuple_text(t->sizes, t->rank));
  }
  require(t->data, name, " must have memory, but its address is null");
  return {static_cast<const float*>(t->data), static_cast<float>(value)};
}

inline Gate checked_gate(std::string_view activation) {
  require(activation == "silu" || activation == "gelu_tanh",
          "activation must be silu or gelu_tanh, but is ", activation);
  return activation == "silu" ? Gate::kSilu : Gate::kGeluTanh;
}

inline float checked_limit(std::optional<double> limit) {
  if (!limit) return INFINITY;
  require(*limit > 0, "limit must be positive, but is ", *limit);
  return static_cast<float>(*limit);
}

// Whether kernels can load the rows of a 16-bit matrix where they are. The launcher copies others.
inline bool has_readable_rows(const TensorView& t) {
  return reinterpret_cast<uintptr_t>(t.data) % kAlignmentBytes == 0 && t.strides[1] == 1 &&
         (t.sizes[0] == 1 ||
          (t.strides[0] >= t.sizes[1] && 2 * t.strides[0] % kAlignmentBytes == 0));
}

// The same memory, as bytes. `t` is a scalar, a vector or a matrix whose last stride is 1.
inline TensorView as_bytes(TensorView t, int element_bytes) {
  if (t.rank == 0) t.rank = 1, t.sizes[0] = 1;
  for (int i = 0; i < t.rank; ++i) t.strides[i] *= element_bytes;
  t.sizes[t.rank - 1] *= element_bytes;
  t.strides[t.rank - 1] = 1;
  return t;
}

inline Activations checked_tokens(const TensorView& x, int k_multiple = 16) {
  require_device("x", x, "x", x);
  require_dtype_of("x", x, kHalfDtypes);
  require_rank("x", x, 2, "(rows, K)");
  const int rows = checked_size("x", "rows", x.sizes[0]);
  const int k = checked_size("x", "K", x.sizes[1], k_multiple);
  return {x.data, checked_codes("x", as_bytes(x, 2)).row_stride_bytes, rows, k,
          x.dtype == std::string_view("bfloat16")};
}

// Like torch._scaled_mm, this goes by size, since producers differ on the shape. But it refuses the
// shapes under which scales in another order would have the right size.
inline Operand checked_operand(const char* name, const TensorView& codes, const char* scales_name,
                               const TensorView& t) {
  const int64_t rows = codes.sizes[0], k = 2 * codes.sizes[1], bytes = blocked_scale_bytes(rows, k);
  require_dtype_of(scales_name, t, kScaleDtypes);
  const bool row_major = t.rank == 2 && t.sizes[0] == rows && t.sizes[1] == k / 16 && bytes > 0;
  if (t.rank < 1 || t.rank > 2 || row_major) {
    fail(scales_name, " must be blocked: pass row-major scales through to_blocked(), and ",
         "flatten() any that are blocked already. It has shape ", tuple_text(t.sizes, t.rank));
  }
  require(element_count(t) == bytes, scales_name, " must have ", bytes, " elements for ", rows,
          " rows and K = ", k, ", but has ", element_count(t));
  require_aligned(scales_name, t);

  Operand operand = checked_codes(name, codes);
  operand.scales = checked_dense(scales_name, t);
  operand.scales_batch_stride_bytes = std::max<int64_t>(bytes, kAlignmentBytes);
  return operand;
}

// The arguments of gated_gemm, or of gemm, which has one set of weights.
struct ProductCall {
  struct Weights {
    TensorView codes, scales;
    OptionalView alpha;
    double value;
  };

  TensorView a;
  OptionalView sfa;
  Weights first;
  std::optional<Weights> second;
  OptionalView row_factors, bias, out;
  const char* out_dtype;
  std::string_view activation = "silu";
  std::optional<double> limit = {};
};

// Fills in all but the output's address.
inline Operation checked_product(const ProductCall& call) {
  const TensorView& a = call.a;
  const auto require_output_like = [&](const char* name, const TensorView& t, Dims shape,
                                       const char* axes) {
    require_device(name, t, "a", a);
    require(t.dtype == std::string_view(call.out_dtype), name, " must have out_dtype, ",
            call.out_dtype, ", but has ", t.dtype);
    require_shape(name, t, shape, axes);
  };
  const auto require_input = [&](const char* name, const TensorView& t, int element_bytes = 1) {
    if (call.out) require_apart("out", *call.out, name, as_bytes(t, element_bytes));
  };

  require_device("a", a, "a", a);
  require(call.sfa || !is_one_of(a.dtype, kCodeDtypes), "sfa must be given with an a of ", a.dtype,
          ", but is None");
  require_dtype_of("a", a, call.sfa ? kCodeDtypes : kHalfDtypes);
  require_rank("a", a, 2, call.sfa ? "(M, K/2)" : "(M, K)");
  const char* b_name = call.second ? "b1" : "b";
  require_device(b_name, call.first.codes, "a", a);
  require_rank(b_name, call.first.codes, 2, "(N, K/2)");
  Operation op{checked_sizes(a, a.sizes[1] * (call.sfa ? 2 : 1), b_name, call.first.codes)};

  require(is_one_of(call.out_dtype, kHalfDtypes), "out_dtype must be float16 or bfloat16, but is ",
          call.out_dtype);
  const bool bfloat16 = call.out_dtype == std::string_view("bfloat16");
  op.output_type = bfloat16 ? OutputType::kBfloat16 : OutputType::kFloat16;
  if (call.out) {
    require_output_like("out", *call.out, {op.m, op.n}, "(M, N)");
    require_aligned("out", *call.out);
    checked_dense("out", *call.out);
  }

  if (call.sfa) {
    require_device("sfa", *call.sfa, "a", a);
    op.a = checked_operand("a", a, "sfa", *call.sfa);
    require_input("sfa", *call.sfa);
  } else {
    op.a = checked_codes("a", as_bytes(a, 2));
  }
  require_input("a", a, call.sfa ? 1 : 2);

  const auto add_weights = [&](const ProductCall::Weights& w, Operand& operand, Factor& alpha,
                               const char* name, const char* scales_name, const char* alpha_name) {
    require_device(name, w.codes, "a", a);
    require_device(scales_name, w.scales, "a", a);
    require_dtype_of(name, w.codes, kCodeDtypes);
    require_shape(name, w.codes, {op.n, op.k / 2}, "(N, K/2)");
    operand = checked_operand(name, w.codes, scales_name, w.scales);
    alpha = checked_factor(alpha_name, w.alpha, w.value, "a", a);
    require_input(name, w.codes);
    require_input(scales_name, w.scales);
    if (w.alpha) require_input(alpha_name, *w.alpha, 4);
  };
  if (call.second) {
    add_weights(call.first, op.b1, op.alpha1, "b1", "sfb1", "alpha1");
    add_weights(*call.second, op.b2, op.alpha2, "b2", "sfb2", "alpha2");
  } else {
    add_weights(call.first, op.b1, op.alpha1, "b", "sfb", "alpha");
    op.b2 = op.b1;
  }

  if (const OptionalView& t = call.row_factors) {
    require(call.sfa.has_value(), "row_factors must be None with a 16-bit a, but is a tensor");
    require_device("row_factors", *t, "a", a);
    require_dtype("row_factors", *t, "float32");
    require_shape("row_factors", *t, {op.m}, "(M)");
    op.row_factors = static_cast<const float*>(checked_dense("row_factors", *t));
    require_input("row_factors", *t, 4);
  }
  if (call.bias) {
    require_output_like("bias", *call.bias, {op.n}, "(N)");
    op.bias = checked_dense("bias", *call.bias);
    require_input("bias", *call.bias, 2);
  }
  op.gate = checked_gate(call.activation);
  op.limit = checked_limit(call.limit);
  return op;
}

}  // namespace nvfp4::checks
