// A whole expert layer, in four launches: the routing, gate and up, down, and the weighted sum.
#include "library/experts/route.cuh"
#include "library/experts/sum.cuh"
#include "library/unit.cuh"

namespace nvfp4 {
namespace {

using Element = Format::Decode::Element;
using GateUp = Library<Gated<false>, true>;
using Down = Library<Plain<false, float>, true>;

// What the launches hand to each other. Rows are pairs of a token and an expert, sorted by expert.
struct Workspace {
  uintptr_t end;
  Run* runs;
  int *run_count, *sources, *rows;
  Element* hidden;
  float* products;

  Workspace(const ExpertLayer& layer, void* start) : end(reinterpret_cast<uintptr_t>(start)) {
    const int64_t pairs = int64_t{layer.tokens} * layer.top;
    require(pairs < 1 << 30, "expert_ids must have under 2^30 elements, but has ", pairs);
    require(layer.experts <= kMostExperts, "gate must have at most ", kMostExperts,
            " experts, but has ", layer.experts);
    take(runs, experts::most_runs(pairs, layer.experts, 8));
    take(run_count, 1), take(sources, pairs), take(rows, pairs);
    take(hidden, pairs * layer.n), take(products, pairs * layer.k);
  }

  template <class T>
  void take(T*& array, int64_t count) {
    array = reinterpret_cast<T*>(end);
    end += (count * sizeof(T) + 255) / 256 * 256;
  }
};

// Gate and up, and after them `down`.
struct Products : Operation {
  Operation down;

  Products with_runs(int most) const {
    Products p = *this;
    p.routing.most_runs = p.down.routing.most_runs = most;
    return p;
  }

  Products(const ExpertLayer& layer, const Workspace& w) {
    const auto product = [&](int n, int k, const void* a, int64_t stride_bytes,
                             const Projection& first, const Projection& second, void* c) {
      Operation p{{layer.tokens * layer.top,
                   n,
                   k,
                   layer.experts,
                   {a, stride_bytes, 16, nullptr, 16},
                   first.weights,
                   second.weights,
                   c}};
      if (!std::is_same_v<Element, __half>) p.output_type = OutputType::kBfloat16;
      p.alpha1.on_device = first.factors, p.alpha2.on_device = second.factors;
      p.routing = {w.runs, w.run_count};
      return p;
    };
    Operation& gate_up = *this;
    gate_up = product(layer.n, layer.k, layer.x, layer.x_row_stride_bytes, layer.gate, layer.up,
                      w.hidden);
    gate_up.gate = layer.activation, gate_up.limit = layer.limit;
    gate_up.routing.sources = w.sources;
    down = product(layer.k, layer.n, w.hidden, layer.n * sizeof(Element), layer.down, layer.down,
                   w.products);
  }
};

// Both products share one list of runs, so their configs come in pairs of one height.
struct LayerConfig {
  int height;
  Config<Operation> gate_up, down;
  std::string_view name = gate_up.name;

  bool supports(const Products& p, const Gpu& gpu) const {
    return gate_up.supports(p, gpu) && down.supports(p.down, gpu);
  }

  double estimate_us(const Products& any, const Gpu& gpu) const {
    const Products p = any.with_runs(experts::likely_runs(any.m, any.l, height));
    return gate_up.estimate_us(p, gpu) + down.estimate_us(p.down, gpu);
  }
};

template <int kRows>
LayerConfig portable_config(std::string_view name) {
  return {kRows, portable::config<GateUp, kRows, portable::Routed>(name),
          portable::config<Down, kRows, portable::Routed>(name)};
}

#if NVFP4_ARCH == 90
template <int kRows, sm90::Pairing kPairing>
LayerConfig hopper_config(std::string_view name) {
  return {kRows, sm90::config<GateUp, kRows, 128, kPairing>(name),
          sm90::config<Down, kRows, 128, kPairing>(name)};
}
#endif

const std::vector<LayerConfig> kConfigs = {
#if NVFP4_ARCH == 90
    hopper_config<16, sm90::Pairing::kNone>("16x128"),
    hopper_config<32, sm90::Pairing::kNone>("32x128"),
    hopper_config<48, sm90::Pairing::kNone>("48x128"),
    hopper_config<80, sm90::Pairing::kShareA>("80x128"),
    hopper_config<112, sm90::Pairing::kShareA>("112x128"),
    hopper_config<144, sm90::Pairing::kShareA>("144x128"),
#endif
    portable_config<8>("mma8"),
    portable_config<16>("mma16"),
    portable_config<24>("mma24"),
};

// With so few tokens that they seldom share an expert, sorting costs more than it saves.
bool is_left_unsorted(const ExpertLayer& layer) {
  return layer.tokens == 1 || 4 * layer.tokens * layer.top <= std::min(layer.experts, 256);
}

template <class Op>
Plan plan_unsorted(const Operation& p, const Gpu& gpu, const ExpertLayer& layer,
                   int pairs_per_source) {
  return portable::Schedule<portable::Tile<Op, portable::Unsorted, 8>>(p, gpu).plan(
      p, experts::Choices(layer), pairs_per_source);
}

}  // namespace

int64_t nvfp4_experts_workspace(const ExpertLayer& layer) { return Workspace(layer, nullptr).end; }

void nvfp4_plan_experts(const ExpertLayer& layer, void* workspace, const char* name,
                        ExpertPlans& plans) {
  const Gpu gpu = current_gpu();
  const Workspace w(layer, workspace);
  const Products any(layer, w);
  if (!*name && is_left_unsorted(layer) && portable::supports(any, gpu) &&
      portable::supports(any.down, gpu)) {
    plans = {Plan{}, plan_unsorted<GateUp>(any, gpu, layer, layer.top),
             plan_unsorted<Down>(any.down, gpu, layer, 1),
             experts::plan_sum<Element>(layer, w.products, nullptr)};
    return;
  }
  const LayerConfig& config = choose(kConfigs, any, gpu, config_named(kConfigs, name));
  const Products p = any.with_runs(experts::most_runs(any.m, any.l, config.height));
  plans = {experts::plan_route(layer, config.height, w.runs, w.run_count, w.sources, w.rows),
           config.gate_up.plan(p, gpu), config.down.plan(p.down, gpu),
           experts::plan_sum<Element>(layer, w.products, w.rows)};
}

}  // namespace nvfp4
