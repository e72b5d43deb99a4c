// What the launches of an expert layer hand to each other.
#pragma once

#include "host/calls.h"
#include "host/error.h"
#include "orders/expert_ids.cuh"
#include "orders/routed.h"

namespace nvfp4::experts {

inline constexpr int kMostExperts = 4096;  // Their counts must fit the routing's shared memory.

inline ExpertIds ids_of(const ExpertsCall& call) {
  return {call.expert_ids, call.ids_are_int64 != 0, call.first_expert, call.experts};
}

// A row is a pair of a token and an expert.
struct Workspace {
  uintptr_t end;
  Run* runs;
  int *run_count, *sources;  // As in Routing.
  int* rows;                 // For each pair its row, or -1 if its expert is not here.
  uint16_t* hidden;
  char* products;

  Workspace(const ExpertsCall& call, void* start, int product_bytes = sizeof(float))
      : end(reinterpret_cast<uintptr_t>(start)) {
    const int64_t pairs = int64_t{call.tokens} * call.top;
    require(pairs < 1 << 30, "expert_ids must have under 2^30 elements, but has ", pairs);
    require(call.experts <= kMostExperts, "up must have at most ", kMostExperts,
            " experts, but has ", call.experts);
    take(runs, most_runs(pairs, call.experts, /*height=*/8));
    take(run_count, 1), take(sources, pairs), take(rows, pairs);
    take(hidden, pairs * call.n), take(products, pairs * call.k * product_bytes);
  }

 protected:
  template <class T>
  void take(T*& array, int64_t count) {
    array = reinterpret_cast<T*>(end);
    end += (count * sizeof(T) + 255) / 256 * 256;
  }
};

}  // namespace nvfp4::experts
