// Two products and a gate, whose outputs leave as the NVFP4 tokens of the next product.
// Only the Blackwell kernel does this.
#include "bindings/library/exports.h"
#include "epilogues/gated.cuh"
#include "ops/product.cuh"

namespace nvfp4 {

struct QuantizedGatedGemm {
  using Call = QuantizedProductCall;

  static const Configs<ScaledProblem>& configs() {
    static const auto all = blackwell_configs<LibraryOperation<Dense, Encoded<Gated<true>>>>();
    return all;
  }

  static Choice choose(const Call& call, const Gpu& gpu, std::string_view name) {
    return nvfp4::choose(configs(), problem(call), gpu, name);
  }

  static int64_t workspace_bytes(const Call&, const Gpu&, Choice) { return 0; }

  template <class Launch>
  static void run(const Call& call, const Gpu& gpu, Choice choice, void*, Launch launch) {
    launch(configs()[choice.config].plan(problem(call), gpu, choice.variant));
  }

 private:
  static ScaledProblem problem(const Call& call) {
    ScaledProblem p = problem_of(call.product);
    p.next_tokens = call.to, p.next_factors = call.next_factor;
    p.c = call.to.codes;  // Nothing is stored through c, but its tensor map needs an address.
    return p;
  }
};

}  // namespace nvfp4

NVFP4_EXPORT(nvfp4::QuantizedGatedGemm)
