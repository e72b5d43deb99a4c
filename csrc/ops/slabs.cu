// What comes before and after another library's product of 16-bit tokens and a slab of weights.
#include "bindings/library/exports.h"
#include "epilogues/gated.cuh"
#include "epilogues/linear.cuh"
#include "kernels/slabs/decode.cuh"
#include "kernels/slabs/finish.cuh"
#include "ops/product.cuh"

namespace nvfp4 {

// There is nothing to choose.
struct Slabs {
  using Call = SlabCall;

  static Configs<Call> configs() { return {}; }
  static Choice choose(const Call&, const Gpu&, std::string_view) { return {}; }
  static int64_t workspace_bytes(const Call&, const Gpu&, Choice) { return 0; }

  template <class Launch>
  static void run(const Call& call, const Gpu&, Choice, void* /*workspace*/, Launch launch) {
    const auto finish = call.product.b2 ? slabs::plan_finish<BuiltTokens, Gated<false>>
                                        : slabs::plan_finish<BuiltTokens, Linear<false>>;
    const auto plan = call.slab.sums ? finish : slabs::plan_decode<BuiltTokens::Decode>;
    launch(plan(problem_of(call.product), call.slab));
  }
};

}  // namespace nvfp4

NVFP4_EXPORT(nvfp4::Slabs)
