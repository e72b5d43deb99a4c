// The rules for one tensor. A refusal names the argument, the rule and the value.
//
// Nothing here sees torch, so the emulator refuses exactly what a GPU build does.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

#include "core/problem.h"
#include "host/error.h"

namespace nvfp4 {

inline constexpr int kMaxRank = 6;

struct TensorView {
  void* data;
  const char* dtype;  // As torch prints it, without "torch.".
  int device;         // The CUDA ordinal, or -1 for anything else.
  int rank;           // May exceed kMaxRank; the further dimensions are then left out.
  int64_t sizes[kMaxRank];
  int64_t strides[kMaxRank];  // In elements.
};

namespace checks {

using Dims = std::initializer_list<int64_t>;

inline constexpr int kAlignmentBytes = 16;       // What TMA asks of addresses and strides.
inline constexpr int64_t kMaxSize = 2000000000;  // Still an int when rounded up to whole tiles.

inline std::string tuple_text(const int64_t* values, int count) {
  std::string text = "(";
  for (int i = 0; i < std::min(count, kMaxRank); ++i) text += (i ? ", " : "") + to_text(values[i]);
  return text + (count > kMaxRank ? ", ...)" : ")");
}

inline bool is_empty(const TensorView& t) {
  return std::count(t.sizes, t.sizes + std::min(t.rank, kMaxRank), 0) > 0;
}

inline void require_device(const char* name, const TensorView& t, const TensorView& a) {
  require(t.device >= 0, name, " must be a CUDA tensor, but is not on a GPU");
  require(t.device == a.device, name, " must be on a's device, cuda:", a.device,
          ", but is on cuda:", t.device);
}

inline void require_dtype(const char* name, const TensorView& t, std::string_view dtype) {
  require(t.dtype == dtype, name, " must have dtype ", dtype, ", but has ", t.dtype);
}

// `axes` spells the shape out for the reader, as in "(M, K/2, L)".
inline void require_rank(const char* name, const TensorView& t, int rank, const char* axes) {
  if (t.rank == rank) return;
  fail(name, " must have shape ", axes, ", but has ", tuple_text(t.sizes, t.rank));
}

inline void require_shape(const char* name, const TensorView& t, Dims shape, const char* axes) {
  const int rank = static_cast<int>(shape.size());
  if (t.rank == rank && std::equal(shape.begin(), shape.end(), t.sizes)) return;
  fail(name, " must have shape ", axes, " = ", tuple_text(shape.begin(), rank), ", but has ",
       tuple_text(t.sizes, t.rank));
}

// Holds the leading dimensions to `strides`. One of size 1 is never stepped along, so it is free.
inline void require_strides(const char* name, const TensorView& t, Dims strides,
                            const char* order) {
  if (is_empty(t)) return;
  const int count = static_cast<int>(strides.size());
  for (int i = 0; i < count; ++i) {
    if (t.sizes[i] == 1 || t.strides[i] == strides.begin()[i]) continue;
    fail(name, " must lie in memory as ", order, ", with strides ",
         tuple_text(strides.begin(), count), ", but has ", tuple_text(t.strides, count));
  }
}

inline void require_aligned(const char* name, const TensorView& t) {
  if (is_empty(t)) return;
  require(t.data != nullptr, name, " must have memory, but its address is null");
  const auto excess = reinterpret_cast<uintptr_t>(t.data) % kAlignmentBytes;
  require(excess == 0, name, " must start at a multiple of 16 bytes, but starts ", excess,
          " past one");
}

// Returns the size called `axis`, which the argument `name` gave.
inline int checked_size(const char* name, const char* axis, int64_t size, int multiple_of = 1) {
  require(size % multiple_of == 0, name, " must have ", axis, " a multiple of ", multiple_of,
          ", but has ", axis, " = ", size);
  require(size <= kMaxSize, name, " must have ", axis, " at most ", kMaxSize, ", but has ", axis,
          " = ", size);
  return static_cast<int>(size);
}

// The stride of dimension `dim` of a tensor of bytes, or `dense` where no step is ever taken.
inline int64_t checked_stride(const char* name, const TensorView& t, int dim, const char* what,
                              int64_t dense, int64_t least = kAlignmentBytes) {
  if (is_empty(t)) return kAlignmentBytes;
  if (t.sizes[dim] == 1) return dense;
  const int64_t stride = t.strides[dim];
  require(stride >= least && stride % kAlignmentBytes == 0, name, " must have a ", what,
          " stride that is a multiple of 16 bytes and at least ", least, ", but has ", stride);
  return stride;
}

// Takes (rows, K/2, L), with the shape and dtype already checked. It leaves out the scales.
inline Operand checked_codes(const char* name, const TensorView& t) {
  require(is_empty(t) || t.strides[1] == 1, name, " must have stride 1 along K, but has ",
          t.strides[1]);
  require_aligned(name, t);
  const int64_t row_stride = checked_stride(name, t, 0, "row", t.sizes[1], t.sizes[1]);
  return {t.data, row_stride, checked_stride(name, t, 2, "batch", t.sizes[0] * row_stride)};
}

// CTAs write c while others still read, so it may not lie within the span of an input,
// whose elements are bytes. c is dense, and its elements take two bytes.
inline void require_apart(const TensorView& c, const char* name, const TensorView& input) {
  if (is_empty(c) || is_empty(input)) return;
  const auto begin = [](const TensorView& t) { return reinterpret_cast<uintptr_t>(t.data); };
  const auto end = [&](const TensorView& t, int element_bytes) {
    int64_t last = 0;
    for (int i = 0; i < t.rank; ++i) last += (t.sizes[i] - 1) * t.strides[i];
    return begin(t) + (last + 1) * element_bytes;
  };
  require(end(c, 2) <= begin(input) || end(input, 1) <= begin(c),
          "c must not share memory with an input, but overlaps ", name);
}

}  // namespace checks
}  // namespace nvfp4
