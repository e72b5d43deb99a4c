// The router's choices: an expert's id for each pair of a token and one of its experts.
#pragma once

#include <cstdint>

namespace nvfp4 {

struct ExpertIds {
  const void* ids;
  bool are_int64;
  int first_expert, experts;  // Those that are on this GPU.

  // Counted from the first that is here, or -1 if it is not.
  __device__ int expert(int pair) const {
    const int32_t* words = static_cast<const int32_t*>(ids) + (pair << are_int64);
    // Without a branch, several of these loads can be in flight.
    const int32_t low = words[0], high = words[are_int64];
    const int64_t id = are_int64 ? int64_t(uint64_t(high) << 32 | uint32_t(low)) : low;
    const uint64_t local = uint64_t(id) - first_expert;
    return local < experts ? int(local) : -1;
  }
};

}  // namespace nvfp4
