// A config is one instance of a kernel. Each operation lists its own.
#pragma once

#include <cmath>
#include <string_view>
#include <vector>

#include "host/plan.h"

namespace nvfp4 {

struct Gpu {
  int sms;
  int shared_bytes;  // The most that a CTA may ask for.
};

struct Estimate {
  double us = INFINITY;  // A config declines a problem by leaving this as it is.
  int variant = 0;  // Of a config with several ways to run, the one that it expects to be best.
};

// P is an Operation's Problem. Neither function sees a size of zero.
template <class P>
struct Config {
  std::string_view name;
  Estimate (*estimate)(const P&, const Gpu&);
  Plan (*plan)(const P&, const Gpu&, int variant);
};

template <class P>
using Configs = std::vector<Config<P>>;

// The config for one shape, with l = 1.
struct TableRow {
  int m, n, k;
  std::string_view config;
};

}  // namespace nvfp4
