// An expert layer on FP8 tensor cores. Before each product, a launch rounds its tokens. The first
// also gathers them in the order of the runs, so that TMA can load them.
//
// The products of down are rounded to 16 bits before their sum. In fp32, writing and reading them
// would take a quarter of the time.
#pragma once

#include "kernels/quantize/to_fp8.cuh"
#include "kernels/sm90_fp8/configs.cuh"
#include "ops/expert_layer.cuh"

namespace nvfp4 {

// Hidden is the epilogue of the first product.
template <class Hidden>
class Fp8ExpertLayer {
 public:
  using Call = ExpertsCall;

  static const std::vector<ExpertConfig<Routed>>& configs() {
    static const std::vector<ExpertConfig<Routed>> all = {
        config<96, 1>("96x64"),
        config<160, 1>("160x64"),
        config<224, 2>("224x64"),
        config<288, 3>("288x64"),
    };
    return all;
  }

  static Choice choose(const Call& call, const Gpu& gpu, std::string_view name) {
    return nvfp4::choose(configs(), ExpertProducts<Routed>(call, {call, nullptr}), gpu, name);
  }

  static int64_t workspace_bytes(const Call& call, const Gpu&, Choice) {
    return Memory(call, nullptr).hidden.end;
  }

  template <class Launch>
  static void run(const Call& call, const Gpu& gpu, Choice choice, void* workspace, Launch launch) {
    const Memory m(call, workspace);
    const ExpertConfig<Routed>& chosen = configs()[choice.config];
    ExpertProducts<Routed> p(call, m.shared);
    m.tokens.feed(p), m.hidden.feed(p.down);
    const auto [up, down] = chosen.plan(p, gpu, choice.variant);
    const Plan plans[] = {
        experts::plan_route(call, m.shared, chosen.height),
        to_fp8::plan(call.x, call.x_stride, call.x_type, call.tokens, call.k, m.tokens,
                     m.shared.rows, call.top),
        up,
        to_fp8::plan(m.shared.hidden, 2ll * call.n, call.x_type, p.m, call.n, m.hidden),
        down,
        experts::plan_sum</*kRounded=*/true>(call, m.shared, /*sorted=*/true),
    };
    for (const Plan& plan : plans) launch(plan);
  }

 private:
  struct Memory {
    experts::Workspace shared;
    to_fp8::Scratch tokens, hidden;

    Memory(const Call& call, void* start)
        : shared(call, start, /*product_bytes=*/2),
          tokens(call.tokens * call.top, call.k, shared.end),
          hidden(call.tokens * call.top, call.n, tokens.end) {}
  };

  template <int kRows, int kPasses>
  static ExpertConfig<Routed> config(std::string_view name) {
    return {kRows, sm90_fp8::config<LibraryOperation<Routed, Hidden>, kRows, kPasses>(name),
            sm90_fp8::config<LibraryOperation<Routed, Rounded<true>>, kRows, kPasses>(name)};
  }
};

}  // namespace nvfp4
