// The order of an expert layer whose pairs have been sorted by expert. A pair is a token and one of
// its experts, and has a row of c.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "orders/expert_ids.cuh"

namespace nvfp4 {

// Rows of c that one expert computes: at most one tile's height, and at least one.
struct alignas(16) Run {
  int expert, first, rows;
};

// Which expert computes which rows. An earlier kernel of the call writes all three arrays.
struct Routing {
  const Run* runs;
  const int* run_count;
  const int* sources;  // For each row of c, its row of a. Null means the same row.
};

// Each expert has at most one run that is not full.
inline int most_runs(int pairs, int experts, int height) {
  return std::min<int64_t>(pairs, (pairs + int64_t{experts} * (height - 1)) / height);
}

struct Routed {
  // b1 and b2 have a batch for each of l experts, while a and c have one in all. Of c's m rows,
  // only those whose expert is on this GPU are computed.
  template <class Base>
  struct Problem : Base {
    Routing routing;
    int likely_rows;
    ExpertIds final_ids = {};  // The router's choices, if they are final when the launch starts.
    bool routing_is_final = false;  // By then.

    // Only the device knows the number of runs, so the host has this bound, and a guess.
    int most_runs(int height) const { return nvfp4::most_runs(this->m, this->l, height); }

    // For a router that chooses evenly. An expert has a run for each multiple of `height` that its
    // count passes, and that count is about normal, with its mean for a variance.
    int likely_runs(int height) const {
      const double mean = double(likely_rows) / this->l;
      double runs = mean / height + 0.5;
      if (mean < 4 * height) {
        runs = 1 - std::exp(-mean);
        for (int full = 1; full < 8; ++full) {
          runs += std::erfc((full * height + 0.5 - mean) / std::sqrt(2 * mean)) / 2;
        }
      }
      constexpr double kUnlikely = 0.2;  // Of a run.
      return std::clamp<double>(std::ceil(runs * this->l - kUnlikely), 1, most_runs(height));
    }
  };
};

}  // namespace nvfp4
