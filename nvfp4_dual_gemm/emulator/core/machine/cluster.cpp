// Sets a cluster up, and decides which warp or asynchronous operation goes next.
#include "machine/hazards.h"
#include "machine/special_registers.h"

namespace emu {
namespace {

constexpr u8 kPoison = 0xAD;            // What local memory holds before it is written.
constexpr u64 kSlice = 4096;            // Instructions that a warp runs before others get a turn.
constexpr int kFruitlessTimeOuts = 64;  // After these, a cluster counts as stalled.

void add_warp(Cta& cta, u32 threads) {
  const Program& program = cta.cluster->launch.program;
  Warp& warp = cta.warps.emplace_back();
  warp.cta = &cta;
  warp.index = cta.warps.size() - 1;
  warp.live = low_bits(threads);
  // A warp touches few of its registers, and calloc leaves the other pages unmapped.
  warp.registers.reset(static_cast<u64*>(std::calloc(program.registers * kWarpSize, sizeof(u64))));
  if (!warp.registers) throw std::bad_alloc();
  for (int lane = 0; lane < kWarpSize; ++lane) {
    Thread& thread = warp.threads[lane];
    thread.warp = &warp;
    thread.lane = lane;
    thread.registers = warp.registers.get() + lane;
    thread.registers[kRankRegister * kWarpSize] = cta.rank << kRankShift;
    thread.local.assign(program.local_bytes, kPoison);
    thread.view.learn(cta.start_agent, 1, View::kExecuted);
    for (const auto& [name, reg] : program.special_registers) {
      thread.registers[reg * kWarpSize] = special_register(thread, name).value_or(0);
    }
  }
}

void finish_task(Cluster& cluster, size_t index) {
  auto task = cluster.tasks.begin() + index;
  if (Queue* queue = task->queue) {
    task =
        std::find_if(cluster.tasks.begin(), task, [&](const Task& t) { return t.queue == queue; });
  }
  const Task finished = std::move(*task);
  cluster.tasks.erase(task);
  cluster.site = finished.site;
  finished.finish();
  if (finished.queue) ++finished.queue->finished, finished.queue->advanced.wake();
  ++cluster.progress;
}

void run_warp(Warp& warp, u64 instructions) {
  while (warp.ready() && instructions--) warp.step();
}

// Every warp runs until it blocks. Only when none can does the oldest operation complete.
bool advance_lazily(Cluster& cluster, const std::vector<Warp*>& ready) {
  for (Warp* warp : ready) run_warp(*warp, kSlice);
  if (!ready.empty()) return true;
  if (cluster.tasks.empty()) return false;
  finish_task(cluster, 0);
  return true;
}

// Slices vary over orders of magnitude, so that some warps get far ahead of others.
bool advance_randomly(Cluster& cluster, const std::vector<Warp*>& ready) {
  if (!cluster.tasks.empty() && (ready.empty() || cluster.random() % 2)) {
    finish_task(cluster, cluster.random() % cluster.tasks.size());
    return true;
  }
  if (ready.empty()) return false;
  Warp& warp = *ready[cluster.random() % ready.size()];
  run_warp(warp, kSlice >> cluster.random() % 13);
  return true;
}

template <class Action>
void for_each_sleeper(Cluster& cluster, Action action) {
  for (Cta& cta : cluster.ctas) {
    for (Warp& warp : cta.warps) warp.for_each(warp.asleep, action);
  }
}

// Lets every poll fail, in case its thread has something else to do.
void time_out(Cluster& cluster) {
  for_each_sleeper(cluster, [](Thread& thread) {
    if (!thread.may_time_out) return;
    thread.polls.clear();
    thread.wake();
  });
}

}  // namespace

Cluster::Cluster(const Launch& launch, u64 index)
    : launch(launch),
      latest_index(index),
      random_state(launch.options.seed.value_or(0) * 0x10001 + index) {
  // Far more than a warp needs to work through all of the data by itself.
  instruction_limit = 1 << 22;
  for (const Buffer& buffer : launch.buffers) instruction_limit += 4 * buffer.bytes;

  const Dim3 shape = launch.cluster, first = launch.first_cta(index);
  for (u32 rank = 0; rank < shape.volume(); ++rank) {
    Cta& cta = ctas.emplace_back();
    const Dim3 inner = shape.point(rank);
    cta.cluster = this;
    cta.rank = rank;
    cta.id = {first.x + inner.x, first.y + inner.y, first.z + inner.z};
    cta.counts.sm = index % launch.clusters_per_wave() * shape.volume() + rank;
    cta.start_agent = agents++;
    cta.shared.resize(launch.program.dynamic_shared_base + launch.dynamic_shared_bytes);
    cta.shared_shadow = Shadow(cta.shared.size());
    cta.live_threads = launch.block.volume();
    for (u32 made = 0; made < cta.live_threads; made += kWarpSize) {
      add_warp(cta, std::min<u32>(kWarpSize, cta.live_threads - made));
    }
  }
}

bool Cluster::run() try {
  std::vector<Warp*> ready;
  u64 progress_before = progress;
  for (int fruitless = 0; fruitless < kFruitlessTimeOuts;) {
    ready.clear();
    bool alive = false;
    for (Cta& cta : ctas) {
      alive |= cta.live_threads > 0;
      for (Warp& warp : cta.warps) {
        if (warp.ready()) ready.push_back(&warp);
      }
    }
    if (launch.options.seed ? advance_randomly(*this, ready) : advance_lazily(*this, ready))
      continue;
    if (!alive) return true;
    fruitless = progress == progress_before ? fruitless + 1 : 0;
    progress_before = progress;
    if (fruitless < kFruitlessTimeOuts) time_out(*this);
  }
  return false;
} catch (Fault& fault) {
  fault.message += text("\n    by ", site);
  throw;
}

Fault Cluster::deadlock() {
  std::string message = "no thread can go on";
  Site last;
  for_each_sleeper(*this, [&](Thread& thread) {
    if (last.thread && last.thread->warp == thread.warp && last.instruction == thread.asleep_at)
      return;
    last = {&thread, thread.asleep_at};
    message += text("\n    ", last);
    for (const auto& [offset, mbarrier] : thread.cta().mbarriers) {
      if (thread.asleep_on != &mbarrier.flipped) continue;
      message += text("\n        waits on the mbarrier at ", Hex{offset}, ", whose phase ",
                      mbarrier.phase, " lacks ", mbarrier.pending, " of ", mbarrier.expected,
                      " arrivals and ", mbarrier.bytes, " bytes");
    }
    if (thread.asleep_on == &thread.warp->gathering) message += "\n        waits for other lanes";
  });
  return {"deadlock", message};
}

std::optional<u64> Cluster::take_successor() {
  if (!launch.program.clusters_take_over || !launch.options.clusters.empty()) return std::nullopt;
  latest_index += launch.clusters_per_wave();
  return latest_index < launch.clusters() ? std::optional(latest_index) : std::nullopt;
}

void Cluster::defer(Queue* queue, std::function<void()> finish) {
  tasks.push_back({site, queue, std::move(finish)});
}

u64 Cluster::random() {  // SplitMix64
  u64 z = random_state += 0x9E3779B97F4A7C15;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
  z = (z ^ z >> 27) * 0x94D049BB133111EB;
  return z ^ z >> 31;
}

void Cluster::add_departure(const char* kind, std::initializer_list<Piece> pieces) {
  outcome.departures[kind] = text(join(pieces), "\n    by ", site);
}

Cta& Cta::sibling(u32 other_rank) const {
  if (other_rank >= cluster->ctas.size()) {
    fault("out-of-bounds", "CTA rank ", other_rank, " in a cluster of ", cluster->ctas.size());
  }
  return cluster->ctas[other_rank];
}

}  // namespace emu
