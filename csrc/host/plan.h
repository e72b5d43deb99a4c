// The seam between kernels and bindings.
//
// A config turns a Problem into a Plan and launches nothing. A binding decides where the Plan runs,
// and knows no kernel.
#pragma once

#include <cstdint>
#include <cstring>

#include "host/error.h"

namespace nvfp4 {

struct Plan {
  const void* kernel = nullptr;  // Null when the output is empty.
  unsigned ctas = 0;
  unsigned ctas_per_cluster = 1;
  unsigned threads = 0;
  unsigned shared_bytes = 0;
  // Device memory for this launch alone, holding anything, at a multiple of 16 bytes.
  size_t workspace_bytes = 0;
  size_t workspace_offset = 0;              // Where in `params` its address goes.
  alignas(128) unsigned char params[1280];  // The kernel's only argument.

  void set_workspace(void* address) {
    std::memcpy(params + workspace_offset, &address, sizeof address);
  }
};

template <class Params>
Plan make_plan(void (*kernel)(Params), const Params& params, int64_t ctas,
               unsigned ctas_per_cluster, unsigned threads, unsigned shared_bytes) {
  static_assert(sizeof(Params) <= sizeof(Plan::params));
  require(ctas <= INT32_MAX, "c must fit a grid of 2^31 - 1 CTAs, but needs ", ctas);
  Plan plan{reinterpret_cast<const void*>(kernel), static_cast<unsigned>(ctas), ctas_per_cluster,
            threads, shared_bytes};
  std::memcpy(plan.params, &params, sizeof params);
  return plan;
}

}  // namespace nvfp4
