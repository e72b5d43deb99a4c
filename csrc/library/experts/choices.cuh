// The router's choices. A pair is a token and one of its experts: an element of `expert_ids`.
#pragma once

#include "library/experts/layer.h"

namespace nvfp4::experts {

struct Choices {
  const void* ids;
  bool are_int64;
  int first_expert, experts;

  explicit Choices(const ExpertLayer& layer)
      : ids(layer.expert_ids),
        are_int64(layer.ids_are_int64),
        first_expert(layer.first_expert),
        experts(layer.experts) {}

  // Counted from the first that is here, or -1 if it is not.
  __device__ int expert(int pair) const {
    const int32_t* words = static_cast<const int32_t*>(ids) + (pair << are_int64);
    const int32_t low = words[0],
                  high = words[are_int64];  // Without a branch, several fly at once.
    const int64_t id = are_int64 ? int64_t(uint64_t(high) << 32 | uint32_t(low)) : low;
    const uint64_t local = uint64_t(id) - first_expert;
    return local < experts ? int(local) : -1;
  }
};

}  // namespace nvfp4::experts
