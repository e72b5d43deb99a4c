// The contest's kernel instances. This half of a build never sees torch:
//   nvcc -std=c++17 -Icsrc -DNVFP4_ARCH=90 -gencode=arch=compute_90a,code=sm_90a
#include "contest/kernels.h"
#include "core/decode.cuh"
#include "core/dispatch.cuh"
#include "epilogue/silu.cuh"
#include "portable/configs.cuh"

#if NVFP4_ARCH == 90
#include "contest/sm90_table.h"
#include "sm90/configs.cuh"
#elif NVFP4_ARCH == 100
#include "contest/sm100_table.h"
#include "sm100/configs.cuh"
#elif NVFP4_ARCH != 80
#error "Define NVFP4_ARCH as 90 (for sm_90a), 100 (for sm_100a and sm_103a) or 80"
#endif

namespace nvfp4 {

// What a kernel is to compute. The library has other such types.
struct Contest {
  using Problem = nvfp4::Problem;
  using Activations = Nvfp4;
  using Epilogue = Silu;
  static constexpr bool kRouted = false;
};

#if NVFP4_ARCH == 90
using sm90::kTable, sm90::Pairing;
static const Configs<Problem> kConfigs = {
    portable::config<Contest, 8>("mma8"),
    portable::config<Contest, 16>("mma16"),
    portable::config<Contest, 24>("mma24"),
    sm90::config<Contest, 16, 128, Pairing::kNone>("16x128"),
    sm90::config<Contest, 32, 64, Pairing::kNone>("32x64"),
    sm90::config<Contest, 32, 128, Pairing::kNone>("32x128"),
    sm90::config<Contest, 64, 64, Pairing::kShareA>("64x64"),
    sm90::config<Contest, 64, 128, Pairing::kShareA>("64x128"),
    sm90::config<Contest, 80, 96, Pairing::kShareA>("80x96"),
    sm90::config<Contest, 96, 64, Pairing::kShareA>("96x64"),
    sm90::config<Contest, 96, 128, Pairing::kShareA>("96x128"),
    sm90::config<Contest, 112, 96, Pairing::kShareA>("112x96"),
    sm90::config<Contest, 112, 128, Pairing::kShareA>("112x128"),
    sm90::config<Contest, 128, 96, Pairing::kShareA, false>("128x96"),
    sm90::config<Contest, 128, 128, Pairing::kShareA, false>("128x128"),
    sm90::config<Contest, 144, 64, Pairing::kShareA>("144x64"),
    sm90::config<Contest, 144, 128, Pairing::kShareA>("144x128"),
    sm90::config<Contest, 32, 64, Pairing::kSplitK>("32x64/2"),
    sm90::config<Contest, 48, 64, Pairing::kSplitK>("48x64/2"),
    sm90::config<Contest, 64, 64, Pairing::kSplitK>("64x64/2"),
    sm90::config<Contest, 80, 64, Pairing::kSplitK>("80x64/2"),
    sm90::config<Contest, 112, 64, Pairing::kSplitK>("112x64/2"),
    sm90::config<Contest, 112, 96, Pairing::kSplitK>("112x96/2"),
    sm90::config<Contest, 128, 96, Pairing::kSplitK>("128x96/2"),
    sm90::config<Contest, 128, 128, Pairing::kSplitK>("128x128/2"),
};
#elif NVFP4_ARCH == 100
using sm100::kTable;
static const Configs<Problem> kConfigs = {
    sm100::config<Contest, 256, 64, 0>("256x64"),
    sm100::config<Contest, 256, 128, 3>("256x128"),
    sm100::config<Contest, 192, 128, 3>("192x128"),
    sm100::config<Contest, 256, 64, 4>("256x64+4"),
    sm100::config<Contest, 256, 128, 5>("256x128+5"),
    portable::config<Contest, 8>("mma8"),
    portable::config<Contest, 16>("mma16"),
};
#else
constexpr std::initializer_list<Choice> kTable;
static const Configs<Problem> kConfigs = {
    portable::config<Contest, 8>("mma8"),
    portable::config<Contest, 16>("mma16"),
    portable::config<Contest, 24>("mma24"),
};
#endif

std::vector<std::string> config_names() {
  std::vector<std::string> names;
  for (const auto& config : kConfigs) names.emplace_back(config.name);
  return names;
}

Plan plan(const Problem& p, std::string_view config) {
  for (const Choice& row : kTable) {
    if (config.empty() && row.m == p.m && row.n == p.n && row.k == p.k && p.l == 1) {
      config = row.config;
    }
  }
  return dispatch(kConfigs, p, config);
}

}  // namespace nvfp4
