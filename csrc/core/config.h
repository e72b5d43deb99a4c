// A config is one instance of a kernel. Each file of instances lists its own.
#pragma once

#include <string_view>
#include <vector>

#include "core/plan.h"
#include "core/problem.h"

namespace nvfp4 {

struct Gpu {
  int sms;
  int shared_bytes;  // The most that a CTA may ask for.
};

// P is Problem, or a type derived from it. None of the functions sees a size of zero.
template <class P>
struct Config {
  std::string_view name;
  bool (*supports)(const P&, const Gpu&);
  double (*estimate_us)(const P&, const Gpu&);  // Ranks configs on shapes that are in no table.
  Plan (*plan)(const P&, const Gpu&);
};

template <class P>
using Configs = std::vector<Config<P>>;

// A row of a dispatch table: the config for one shape, with l = 1.
struct Choice {
  int m, n, k;
  std::string_view config;
};

}  // namespace nvfp4
