// A whole expert layer, in four launches: the routing, up and any gate, down, and the weighted sum.
// A few pairs need no routing, and if their weights are small too, down makes the sum itself.
#pragma once

#include <array>
#include <cmath>

#include "epilogues/expert.cuh"
#include "host/dispatch.h"
#include "kernels/experts/route.cuh"
#include "kernels/experts/sum.cuh"
#include "kernels/pairwise/plan.cuh"
#include "ops/kernels.cuh"

namespace nvfp4 {

// The two products of a call, in some order. Their sizes are those of the first.
template <class Order>
struct ExpertProducts : Order::template Problem<ScaledProblem> {
  using Product = typename Order::template Problem<ScaledProblem>;
  Product down;

  ExpertProducts(const ExpertsCall& call, const experts::Workspace& w) {
    const bool gated = call.gate.codes;
    const Weights gate{call.gate, call.gate_strides}, up{call.up, call.up_strides};
    const Weights last{call.down, call.down_strides};
    fill(*this, call, call.n, call.k, call.x, call.x_stride, gated ? gate : up, up, w.hidden);
    fill(down, call, call.k, call.n, w.hidden, call.n * sizeof *w.hidden, last, last, w.products);
    this->activation = call.activation, this->limit = call.limit;
    if constexpr (std::is_same_v<Order, Routed>) {
      this->routing = {w.runs, w.run_count, w.sources};
      down.routing = {w.runs, w.run_count, nullptr};
    } else {
      this->ids = down.ids = experts::ids_of(call);
      this->pairs_per_source = call.top, down.pairs_per_source = 1;
    }
  }

 private:
  struct Weights : ExpertWeights {
    ExpertStrides strides;
  };

  static void fill(Product& p, const ExpertsCall& call, int n, int k, const void* a,
                   int64_t a_stride, const Weights& first, const Weights& second, void* c) {
    const auto operand = [&](const Weights& w) {
      return Operand{w.codes, w.strides.row, w.strides.expert, w.scales, blocked_scale_bytes(n, k)};
    };
    const int pairs = call.tokens * call.top;
    static_cast<Problem&>(p) = {
        pairs,           n, k, call.experts, {a, a_stride, 16, nullptr, 16}, operand(first),
        operand(second), c};
    p.output_type = call.x_type;
    p.alpha1.on_device = first.factors, p.alpha2.on_device = second.factors;
    p.likely_rows = (int64_t{pairs} * call.experts - 1) / call.all_experts + 1;
  }
};

// Both products share one list of runs, so their configs come in pairs of one height.
template <class Order>
struct ExpertConfig {
  using Product = typename ExpertProducts<Order>::Product;
  int height;
  Config<Product> up, down;
  bool allows_early_reads = false;  // See experts/early_reads.cuh.
  std::string_view name = up.name;

  Estimate estimate(const ExpertProducts<Order>& p, const Gpu& gpu) const {
    const Estimate first = up.estimate(p, gpu), second = down.estimate(p.down, gpu);
    return {first.us + second.us, first.variant | second.variant << 16};
  }

  std::array<Plan, 2> plan(const ExpertProducts<Order>& p, const Gpu& gpu, int variant) const {
    return {up.plan(p, gpu, variant & 0xFFFF), down.plan(p.down, gpu, variant >> 16)};
  }
};

// Hidden is the epilogue of the first product.
template <class Hidden>
class ExpertLayer {
 public:
  using Call = ExpertsCall;

  static const std::vector<ExpertConfig<Routed>>& configs() {
    static const std::vector<ExpertConfig<Routed>> all = {
#if NVFP4_HAS_WGMMA
        hopper_config<16, sm90::kAlone>("16x128"),    hopper_config<32, sm90::kAlone>("32x128"),
        hopper_config<48, sm90::kAlone>("48x128"),    hopper_config<80, sm90::kShareA>("80x128"),
        hopper_config<112, sm90::kShareA>("112x128"), hopper_config<144, sm90::kShareA>("144x128"),
#else
        tall_config<64>("tall64"),        tall_config<128>("tall128"),
#endif
        portable_config<Routed, 8>("mma8"),           portable_config<Routed, 16>("mma16"),
        portable_config<Routed, 24>("mma24"),
    };
    return all;
  }

  static Choice choose(const Call& call, const Gpu& gpu, std::string_view name) {
    const experts::Workspace w(call, nullptr);
    if (name.empty() && !gains_by_sorting(call)) {
      const ExpertProducts<Unsorted> p(call, w);
      if (pairwise::suits<PairwiseUp>(p, call, gpu) &&
          pairwise::suits<PairwiseDown>(p.down, call, gpu)) {
        return {kPairwise, 0};
      }
      const auto [us, variant] = unsorted().estimate(p, gpu);
      if (us < INFINITY) return {kUnsorted, variant};
    }
    return nvfp4::choose(configs(), ExpertProducts<Routed>(call, w), gpu, name);
  }

  static int64_t workspace_bytes(const Call& call, const Gpu&, Choice) {
    return experts::Workspace(call, nullptr).end;
  }

  // All is planned before anything is launched, since a plan may be refused.
  template <class Launch>
  static void run(const Call& call, const Gpu& gpu, Choice choice, void* workspace, Launch launch) {
    const experts::Workspace w(call, workspace);
    const auto launch_all = [&](std::initializer_list<Plan> plans) {
      for (const Plan& plan : plans) launch(plan);
    };
    const auto sum_after = [&](const auto& config, bool sorted) {
      return config.allows_early_reads ? experts::plan_early_sum(call, w, sorted, gpu)
                                       : experts::plan_sum(call, w, sorted);
    };
    if (choice.config == kPairwise) {
      const ExpertProducts<Unsorted> p(call, w);
      launch_all({pairwise::plan<PairwiseUp>(p, call, gpu),
                  pairwise::plan<PairwiseDown>(p.down, call, gpu)});
    } else if (choice.config == kUnsorted) {
      const auto [up, down] = unsorted().plan({call, w}, gpu, choice.variant);
      launch_all({up, down, sum_after(unsorted(), false)});
    } else {
      const ExpertConfig<Routed>& config = configs()[choice.config];
      ExpertProducts<Routed> p(call, w);
      p.final_ids = p.down.final_ids = experts::ids_of(call);
      p.down.routing_is_final = config.allows_early_reads;
      const auto [up, down] = config.plan(p, gpu, choice.variant);
      launch_all({experts::plan_route(call, w, config.height), up, down, sum_after(config, true)});
    }
  }

 private:
  static constexpr int kUnsorted = -1, kPairwise = -2;  // As a Choice's config.

  using PairwiseUp = pairwise::Product<BuiltTokens, Hidden, /*kDown=*/false>;
  using PairwiseDown = pairwise::Product<BuiltTokens, Rounded<false>, /*kDown=*/true>;

  // Sorting takes a launch, and saves reading an expert again for each further token that has it.
  // The limit is where the two ways took the same time on an H200, with an even router.
  static bool gains_by_sorting(const Call& call) {
    constexpr double kMostRepeatedBytes = 9e6;
    if (call.tokens == 1) return false;
    if (call.tokens * call.top > std::min(call.all_experts / 2, 64)) return true;
    const double chance = double(call.top) / call.all_experts;
    const double repeats = call.tokens * chance - 1 + std::pow(1 - chance, call.tokens);
    const double bytes = (Hidden::kGated ? 3 : 2) * 9.0 / 16 * call.n * call.k;
    return call.experts * repeats * bytes > kMostRepeatedBytes;
  }

  static ExpertConfig<Unsorted> unsorted() { return portable_config<Unsorted, 8>("mma8"); }

  template <class Order, int kRows>
  static ExpertConfig<Order> portable_config(std::string_view name) {
    return {kRows, portable::expert_config<LibraryOperation<Order, Hidden>, kRows>(name),
            portable::expert_config<LibraryOperation<Order, Unrounded<false>>, kRows>(name),
            /*allows_early_reads=*/NVFP4_HAS_DEPENDENT_LAUNCH};
  }

#if NVFP4_HAS_WGMMA
  template <int kRows, sm90::Pairing kPairing>
  static ExpertConfig<Routed> hopper_config(std::string_view name) {
    return {kRows, sm90::config<LibraryOperation<Routed, Hidden>, kRows, 128, kPairing>(name),
            sm90::config<LibraryOperation<Routed, Unrounded<false>>, kRows, 128, kPairing>(name)};
  }
#else
  template <int kRows>
  static ExpertConfig<Routed> tall_config(std::string_view name) {
    return {kRows, tall::config<LibraryOperation<Routed, Hidden>, kRows>(name),
            tall::config<LibraryOperation<Routed, Unrounded<false>>, kRows>(name)};
  }
#endif
};

}  // namespace nvfp4
