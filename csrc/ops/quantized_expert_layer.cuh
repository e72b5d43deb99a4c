// A whole expert layer with NVFP4 activations, in six launches: the routing, a gather that
// quantises, up and any gate, a second gather, down, and the weighted sum.
//
// On Blackwell the first product encodes its own outputs. The second gather is then left with only
// the experts that have no fixed factor for them.
#pragma once

#include "kernels/experts/gather.cuh"
#include "ops/expert_layer.cuh"

namespace nvfp4 {

struct QuantizedExpertConfig : ExpertConfig<Routed> {
  int scale_pitch = 0;   // As the gather takes it.
  bool encodes = false;  // Whether the first product does, for an expert with a fixed factor.
};

struct QuantizedWorkspace : experts::Workspace {
  Run* listed;
  EncodedTokens tokens, hidden_tokens;

  QuantizedWorkspace(const ExpertsCall& call, const QuantizedExpertConfig& config, void* start)
      : Workspace(call, start) {
    const int64_t pairs = call.tokens * call.top;
    const int64_t most = most_runs(pairs, call.experts, config.height);
    const auto take_tokens = [&](EncodedTokens& to, int k) {
      take(to.codes, pairs * k / kGroupK), take(to.row_factors, pairs);
      take(to.scales, blocked_scale_bytes(std::max(pairs, most * config.scale_pitch), k));
    };
    take(listed, most), take_tokens(tokens, call.k), take_tokens(hidden_tokens, call.n);
  }
};

// Hidden is the epilogue of the first product, and takes row factors.
template <class Hidden>
class QuantizedExpertLayer {
 public:
  using Call = QuantizedExpertsCall;

  // A Blackwell config is named for a tile's tokens and rows of weights.
  static const std::vector<QuantizedExpertConfig>& configs() {
    static const std::vector<QuantizedExpertConfig> all = {
#if NVFP4_HAS_TCGEN05
        blackwell_config<128, 256>("128x256t"),
        blackwell_config<128, 512>("128x512t"),
        blackwell_config<192, 256>("192x256t"),
        blackwell_config<192, 512>("192x512t"),
        blackwell_config<384, 256>("384x256t"),
#elif NVFP4_HAS_FP4_MMA_SYNC
        geforce_config<32, 64>("32x64"),     geforce_config<64, 64>("64x64"),
        geforce_config<128, 128>("128x128"),
#endif
        portable_config<8>("mma8"),
        portable_config<24>("mma24"),
    };
    return all;
  }

  static Choice choose(const Call& call, const Gpu& gpu, std::string_view name) {
    const QuantizedWorkspace w(call.layer, configs()[0], nullptr);
    return nvfp4::choose(configs(), products(call, w), gpu, name);
  }

  static int64_t workspace_bytes(const Call& call, const Gpu&, Choice choice) {
    return QuantizedWorkspace(call.layer, configs()[choice.config], nullptr).end;
  }

  template <class Launch>
  static void run(const Call& call, const Gpu& gpu, Choice choice, void* workspace, Launch launch) {
    const ExpertsCall& layer = call.layer;
    const QuantizedExpertConfig& config = configs()[choice.config];
    const QuantizedWorkspace w(layer, config, workspace);
    const ExpertProducts<Routed> p = products(call, w);
    const auto [up, down] = config.plan(p, gpu, choice.variant);
    const int height = config.height, pitch = config.scale_pitch;
    const Routing routed{w.runs, w.run_count, w.sources};
    const experts::GatherParams tokens{layer.x,         layer.x_stride, layer.k, routed, w.listed,
                                       call.gate_input, call.up_input,  false,   pitch,  w.tokens};
    const experts::GatherParams hidden{
        w.hidden, int64_t{layer.n} * 2, layer.n,        p.routing, nullptr,
        nullptr,  call.down_input,      config.encodes, pitch,     w.hidden_tokens};
    const Plan plans[] = {experts::plan_route(layer, w, height),
                          experts::plan_gather(tokens, p, height, gpu),
                          up,
                          experts::plan_gather(hidden, p, height, gpu),
                          down,
                          experts::plan_sum(layer, w, /*sorted=*/true)};
    for (const Plan& plan : plans) launch(plan);
  }

 private:
  using Last = LibraryOperation<Routed, Unrounded<true>>;

  static ExpertProducts<Routed> products(const Call& call, const QuantizedWorkspace& w) {
    ExpertProducts<Routed> p(call.layer, w);
    const auto feed = [&](auto& product, const EncodedTokens& tokens) {
      product.a = {tokens.codes, product.k / 2, 16, tokens.scales, 16};
      product.row_factors = tokens.row_factors;
      product.routing = {w.listed, w.run_count, nullptr};
    };
    feed(p, w.tokens), feed(p.down, w.hidden_tokens);
    p.next_tokens = w.hidden_tokens, p.next_factors = call.down_input;
    return p;
  }

  template <int kRows>
  static QuantizedExpertConfig portable_config(std::string_view name) {
    return {{kRows, portable::config<LibraryOperation<Routed, Hidden>, kRows>(name),
             portable::config<Last, kRows>(name)}};
  }

#if NVFP4_HAS_TCGEN05
  template <int kHeight, int kWidth>
  static QuantizedExpertConfig blackwell_config(std::string_view name) {
    using First = LibraryOperation<Routed, Encoded<Hidden>>;
    return {{kHeight, sm100::swapped_config<First, kHeight, kWidth / (1 + Hidden::kGated)>(name),
             sm100::swapped_config<Last, kHeight, kWidth>(name)},
            run_scale_pitch(kHeight),
            /*encodes=*/true};
  }
#elif NVFP4_HAS_FP4_MMA_SYNC
  template <int kRows, int kColumns>
  static QuantizedExpertConfig geforce_config(std::string_view name) {
    return {{kRows, sm120::config<LibraryOperation<Routed, Hidden>, kRows, kColumns>(name),
             sm120::config<Last, kRows, kColumns>(name)},
            run_scale_pitch(kRows)};
  }
#endif
};

}  // namespace nvfp4
