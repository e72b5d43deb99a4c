// Tokens of 16 bits to NVFP4, under one factor or a factor for each.
#include "bindings/library/exports.h"
#include "kernels/quantize/by_tensor.cuh"
#include "kernels/quantize/by_token.cuh"

namespace nvfp4 {

// There is nothing to choose.
struct Quantize {
  using Call = QuantizeCall;

  static Configs<Call> configs() { return {}; }
  static Choice choose(const Call&, const Gpu&, std::string_view) { return {}; }
  static int64_t workspace_bytes(const Call&, const Gpu&, Choice) { return 0; }

  template <class Launch>
  static void run(const Call& call, const Gpu&, Choice, void* /*workspace*/, Launch launch) {
    launch(call.row_factors ? by_token::plan(call) : by_tensor::plan(call));
  }
};

}  // namespace nvfp4

NVFP4_EXPORT(nvfp4::Quantize)
