// One call of a library operator, after its arguments have been checked.
#pragma once

#include <cmath>

#include "core/config.h"

namespace nvfp4 {

// Multiplies a product: by `value`, and by a float in device memory unless `on_device` is null.
struct Factor {
  const float* on_device = nullptr;  // One for each expert, where there are experts.
  float value = 1.0f;

  __device__ float read(int expert = 0) const {
    return on_device ? value * on_device[expert] : value;
  }
};

enum class OutputType : int { kFloat16, kBfloat16 };
enum class Gate : int { kSilu, kGeluTanh };

// Rows of c that one expert computes: at most one tile's height, and at least one.
struct alignas(16) Run {
  int expert, first, rows;
};

// Which expert computes which rows. An earlier kernel of the call writes all three arrays.
struct Routing {
  const Run* runs = nullptr;
  const int* run_count = nullptr;
  const int* sources = nullptr;  // For each row of c, its row of a. Null means the same row.
  int most_runs = 0;             // A bound on *run_count that the host knows.
};

// With x = (a @ b1.T * row_factors) * alpha1, and y likewise from b2 and alpha2:
//   gated:  c = gate(min(x, limit)) * clamp(y, -limit, limit)
//   plain:  c = x + bias, and b2 is a copy of b1
// If the activations are 16-bit, a.data holds them and a.scales is null. With a routing, b1 and b2
// have a batch for each of l experts, while a and c have one in all, and c has m rows.
struct Operation : Problem {
  OutputType output_type = OutputType::kFloat16;
  Factor alpha1, alpha2;
  const float* row_factors = nullptr;  // One for each row of NVFP4 activations, or null.
  Gate gate = Gate::kSilu;
  float limit = INFINITY;
  const void* bias = nullptr;  // n values of the output's type, or null. Not with k = 0.
  Routing routing;
};

// A unit is the instances of one operation for one format of activations, built apart from torch.
// dual_gemm.cu and gemm.cu each export these, and name their format with -DNVFP4_ACTIVATIONS=Nvfp4,
// Float16 or Bfloat16. An empty `config` asks for the best one.
#pragma GCC visibility push(default)
extern "C" void nvfp4_plan(const Operation& operation, const char* config, Plan& plan);
extern "C" const Configs<Operation>& nvfp4_configs();
#pragma GCC visibility pop

}  // namespace nvfp4
