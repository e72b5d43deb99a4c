// The contest's kernels for sm_120 and sm_121 alone: their own, and the portable one for few
// tokens.
#include "kernels/portable/configs.cuh"
#include "kernels/sm120/configs.cuh"
#include "ops/contest/operation.cuh"

const std::vector<nvfp4::TableRow> nvfp4::kTable;

const nvfp4::Configs<nvfp4::Problem> nvfp4::kConfigs = [] {
  auto configs = sm120::dense_configs<Contest>();
  configs.push_back(portable::config<Contest, 8>("mma8"));
  configs.push_back(portable::config<Contest, 16>("mma16"));
  configs.push_back(portable::config<Contest, 24>("mma24"));
  return configs;
}();
