// Checks the tensors, and launches on CUDA's default queue, as the contest requires.
//
// It includes as little of torch as it can, since those headers are most of the build time.
#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "bindings/contest/arguments.h"
#include "bindings/contest/torch_view.h"
#include "host/launch.h"
#include "ops/contest/plan.h"

namespace nvfp4 {
namespace {

void run(const at::Tensor& a, const at::Tensor& b1, const at::Tensor& b2, const at::Tensor& sfa,
         const at::Tensor& sfb1, const at::Tensor& sfb2, const at::Tensor& c,
         std::string_view config) {
  const Problem problem = contest_problem({view_of(a), view_of(b1), view_of(b2), view_of(sfa),
                                           view_of(sfb1), view_of(sfb2), view_of(c)});
  const c10::DeviceGuard on_their_gpu(a.device());
  Plan launch = plan(problem, config);
  at::Tensor workspace;  // Once it is freed, torch reuses it only behind this launch.
  if (launch.workspace_bytes) {
    workspace = c.new_empty(ceil_div(launch.workspace_bytes, c.element_size()));
    launch.set_workspace(workspace.data_ptr());
  }
  enqueue(launch);
}

std::vector<std::string> config_names() {
  std::vector<std::string> names;
  for (const auto& config : kConfigs) names.emplace_back(config.name);
  return names;
}

// The name holds a hash of the source, since torch aborts if one name is registered twice.
// TORCH_LIBRARY pastes its argument, so it takes this second macro to expand the name first.
#define NVFP4_LIBRARY(name, library) TORCH_LIBRARY(name, library)

NVFP4_LIBRARY(TORCH_EXTENSION_NAME, library) {
  library.def(
      "run(Tensor a, Tensor b1, Tensor b2, Tensor sfa_blocked, Tensor sfb1_blocked, "
      "Tensor sfb2_blocked, Tensor(c!) c, str config='') -> ()",
      &run);
  library.def("config_names", &config_names);
}

}  // namespace
}  // namespace nvfp4
