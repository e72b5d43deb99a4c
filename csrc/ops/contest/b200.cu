// The contest's kernels for a B200 alone: tcgen05 at every shape.
#include "ops/contest/sm100.cuh"

const nvfp4::Configs<nvfp4::Problem> nvfp4::kConfigs = own_configs();
