// The order of an expert layer with so few pairs that each reads its expert's weights on its own.
#pragma once

#include "orders/expert_ids.cuh"

namespace nvfp4 {

struct Unsorted {
  // As for Routed, but row i of c belongs to pair i, and comes from row i / pairs_per_source of a.
  template <class Base>
  struct Problem : Base {
    ExpertIds ids;
    int pairs_per_source, likely_rows;
  };
};

}  // namespace nvfp4
