// The contest's operation, and how a call of it is planned.
#pragma once

#include "core/decode.cuh"
#include "core/operation.h"
#include "epilogues/silu.cuh"
#include "host/dispatch.h"
#include "kernels/zero_fill.cuh"
#include "ops/contest/plan.h"
#include "orders/dense.h"

namespace nvfp4 {

using Contest = Operation<Nvfp4, Dense, Silu>;

extern const std::vector<TableRow> kTable;

Plan plan(const Problem& p, std::string_view config) {
  require_known(kConfigs, config);
  if (p.m == 0 || p.n == 0 || p.l == 0) return {};
  if (p.k == 0) return plan_zero_fill(p);
  for (const TableRow& row : kTable) {
    if (config.empty() && row.m == p.m && row.n == p.n && row.k == p.k && p.l == 1) {
      config = row.config;
    }
  }
  const Gpu gpu = current_gpu();
  const Choice choice = choose(kConfigs, p, gpu, config);
  return kConfigs[choice.config].plan(p, gpu, choice.variant);
}

}  // namespace nvfp4
