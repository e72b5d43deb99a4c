// The contest's kernels for any GPU: that GPU's own, if it has one, and the portable kernel.
//
//   nvcc -std=c++17 -Icsrc -DNVFP4_ARCH=90 -gencode=arch=compute_90a,code=sm_90a
#include "kernels/portable/configs.cuh"
#include "ops/contest/operation.cuh"

#if NVFP4_HAS_TCGEN05
#include "ops/contest/sm100.cuh"
#elif NVFP4_HAS_WGMMA
#include "ops/contest/sm90.cuh"
#else
static nvfp4::Configs<nvfp4::Problem> own_configs() { return {}; }
const std::vector<nvfp4::TableRow> nvfp4::kTable;
#endif

const nvfp4::Configs<nvfp4::Problem> nvfp4::kConfigs = [] {
  auto configs = own_configs();
  configs.push_back(portable::config<Contest, 8>("mma8"));
  configs.push_back(portable::config<Contest, 16>("mma16"));
#if !NVFP4_HAS_TCGEN05
  configs.push_back(portable::config<Contest, 24>("mma24"));
#endif
  return configs;
}();
