// What the checks need to know of a torch tensor.
#pragma once

#include <ATen/core/TensorBase.h>

#include "bindings/contest/rules.h"

namespace nvfp4 {

inline const char* dtype_name(c10::ScalarType type) {
  using Type = c10::ScalarType;
  static constexpr std::pair<Type, const char*> kNames[] = {
      {Type::Float4_e2m1fn_x2, "float4_e2m1fn_x2"},
      {Type::Float8_e4m3fn, "float8_e4m3fn"},
      {Type::Float8_e5m2, "float8_e5m2"},
      {Type::Float8_e8m0fnu, "float8_e8m0fnu"},
      {Type::Half, "float16"},
      {Type::BFloat16, "bfloat16"},
      {Type::Float, "float32"},
      {Type::Double, "float64"},
      {Type::Byte, "uint8"},
      {Type::Char, "int8"},
      {Type::Int, "int32"},
      {Type::Long, "int64"},
  };
  for (const auto& [known, name] : kNames) {
    if (known == type) return name;
  }
  return c10::toString(type);
}

inline TensorView view_of(const at::TensorBase& tensor) {
  TensorView view{nullptr, "none", -1};
  if (!tensor.is_cuda()) return view;  // That is the first thing refused. None arrives here too.
  view.dtype = dtype_name(tensor.scalar_type());
  view.device = tensor.get_device();
  view.data = tensor.data_ptr();
  view.rank = static_cast<int>(tensor.dim());
  std::copy_n(tensor.sizes().begin(), std::min(view.rank, kMaxRank), view.sizes);
  std::copy_n(tensor.strides().begin(), std::min(view.rank, kMaxRank), view.strides);
  return view;
}

}  // namespace nvfp4
