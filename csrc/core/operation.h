// What a kernel is to compute.
//
// Each kernel's parts.cuh says which of its own types serves each of these choices, and refuses at
// compile time those that it cannot serve.
#pragma once

#include <type_traits>

namespace nvfp4 {

// Tokens:   the format of a's rows. Nvfp4, Float16, Bfloat16 or Fp8.
// Order:    which rows of a meet which weights. See orders/.
// Epilogue: how sums become outputs. See epilogues/.
// With kDependent_, a launch may start while the kernel before it is still running.
template <class Tokens_, class Order_, class Epilogue_, bool kDependent_ = false>
struct Operation {
  using Tokens = Tokens_;
  using Order = Order_;
  using Epilogue = Epilogue_;
  using Problem = typename Order::template Problem<typename Epilogue::Problem>;
  static constexpr bool kDependent = kDependent_;
};

struct Dense;
struct Routed;
struct Unsorted;

template <class Op, class Order>
constexpr bool kHasOrder = std::is_same_v<typename Op::Order, Order>;

}  // namespace nvfp4
