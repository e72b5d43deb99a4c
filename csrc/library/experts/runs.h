// How many runs a routing has. Only the device knows, so the host has a bound and a guess.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace nvfp4::experts {

// Each expert has at most one run that is not full.
inline int most_runs(int pairs, int experts, int height) {
  return std::min<int64_t>(pairs, (pairs + int64_t{experts} * (height - 1)) / height);
}

// For a router that chooses evenly. An expert has a run for each multiple of `height` that its
// count passes, and that count is about normal, with its mean for a variance.
inline int likely_runs(int pairs, int experts, int height) {
  const double mean = double(pairs) / experts;
  double runs = mean / height + 0.5;
  if (mean < 4 * height) {
    runs = 1 - std::exp(-mean);
    for (int full = 1; full < 8; ++full) {
      runs += std::erfc((full * height + 0.5 - mean) / std::sqrt(2 * mean)) / 2;
    }
  }
  return std::clamp<double>(std::ceil(runs * experts), 1, most_runs(pairs, experts, height));
}

}  // namespace nvfp4::experts
