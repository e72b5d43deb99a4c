// CTA and cluster barriers, and fences.
#include <utility>

#include "isa/decoder.h"

namespace emu {
namespace {

void open_barrier(Barrier& barrier) {
  barrier.arrived.clear();
  barrier.next = std::make_shared<Opening>();
  barrier.opened.wake();
}

bool has_arrived(const Barrier& barrier, const Warp& warp) {
  const auto found = barrier.arrived.find(&warp);
  return found != barrier.arrived.end() && !(warp.live & ~found->second);
}

bool all_have_arrived(const Barrier& barrier, const Cta& cta) {
  return std::all_of(cta.warps.begin(), cta.warps.end(),
                     [&](const Warp& warp) { return !warp.live || has_arrived(barrier, warp); });
}

void arrive_at(Barrier& barrier, Thread& t, bool relaxed) {
  Lanes& arrived = barrier.arrived[t.warp];
  if (arrived >> t.lane & 1) fault("barrier", "a thread arrives twice before the barrier opens");
  arrived |= Lanes{1} << t.lane;
  t.release(barrier.next->view, relaxed);
}

// A thread that waits arrives, sleeps, and runs the instruction again to leave.
Handler cta_barrier(Decoder& d) {
  enum { kSync, kArrive, kReduce };
  d.take("cta"), d.take("aligned");
  const int mode = d.choose({"sync", "arrive", "red"}, kSync),
            tally = d.choose({"popc", "and", "or"}, 0);
  d.optional_type();
  const Operand *result = d.operands, *op = d.operands + (mode == kReduce);
  const Operand* vote = d.operands + d.count - 1;
  const bool is_counted = d.count == (mode == kReduce ? 4 : 2);
  return each_thread([=](Thread& t) {
    if (const std::shared_ptr<Opening> opening = std::move(t.awaited_opening)) {
      t.acquire(opening->view, false);
      const u32 tallies[] = {opening->votes, opening->votes == opening->voters, opening->votes > 0};
      if (mode == kReduce) t.set(*result, tallies[tally]);
      return;
    }
    const u32 id = t.get(op[0]), threads = is_counted ? t.get(op[1]) : 0;
    if (id >= 16 || threads % kWarpSize) {
      fault("barrier", "there is no barrier ", id, " for ", threads, " threads");
    }
    Barrier& barrier = t.cta().barriers[id];
    if (barrier.arrived.empty()) barrier.threads = threads;
    const auto in_full = [&](u32 count) {
      return count ? count : t.cta().warps.size() * kWarpSize;
    };
    if (in_full(barrier.threads) != in_full(threads)) {
      fault("barrier", "barrier ", id, " is told of both ", in_full(barrier.threads), " and ",
            in_full(threads), " threads");
    }
    arrive_at(barrier, t, false);
    barrier.next->voters += 1;
    barrier.next->votes += mode == kReduce && (t.get(*vote) & 1);
    if (mode != kArrive) t.awaited_opening = barrier.next, t.sleep_and_retry(barrier.opened);
    if (has_arrived(barrier, *t.warp)) try_open(barrier, t.cta());
  });
}

// In a launch without clusters, an H200 skips the arrival and makes the wait a bar.sync 0.
void wait_without_cluster(Thread& t) {
  if (const std::shared_ptr<Opening> opening = std::move(t.awaited_opening)) {
    return t.acquire(opening->view, false);
  }
  Barrier& barrier = t.cta().barriers[0];
  if (barrier.arrived.empty()) barrier.threads = 0;
  arrive_at(barrier, t, false);
  t.awaited_opening = barrier.next, t.sleep_and_retry(barrier.opened);
  if (has_arrived(barrier, *t.warp)) try_open(barrier, t.cta());
}

Handler cluster_barrier(Decoder& d) {
  d.take("aligned");
  const bool relaxed = d.take("relaxed");
  d.choose({"release", "acquire"});
  if (d.take("arrive")) {
    return each_thread([relaxed](Thread& t) {
      if (!t.cluster().launch.names_cluster) return;
      Barrier& barrier = t.cluster().barrier;
      arrive_at(barrier, t, relaxed);
      t.awaited_cluster_opening = barrier.next;
      if (has_arrived(barrier, *t.warp)) try_open_cluster_barrier(t.cluster());
    });
  }
  d.take("wait");
  return each_thread([](Thread& t) {
    if (!t.cluster().launch.names_cluster) return wait_without_cluster(t);
    Barrier& barrier = t.cluster().barrier;
    if (!t.awaited_cluster_opening) fault("barrier", "a thread waits without having arrived");
    if (t.awaited_cluster_opening == barrier.next) return t.sleep_and_retry(barrier.opened);
    t.acquire(std::exchange(t.awaited_cluster_opening, nullptr)->view, false);
  });
}

Handler fence(Decoder& d) {
  if (d.take("proxy")) {
    d.ordering();
    const bool is_global = d.space() == Space::kGlobal;
    if (d.choose({"alias", "tensormap::generic"}) >= 0) return do_nothing();
    if (d.choose({"async", "async::generic"}) < 0) d.refuse();
    d.take_prefixed("sync_restrict::");
    if (is_global) return do_nothing();
    return each_thread([](Thread& t) { t.view.promote(View::kVisible, View::kProxied); });
  }
  if (d.take("mbarrier_init")) {
    d.ordering();
    return each_thread([](Thread& t) {
      t.released.witness(t.init_agent, t.view.time(t.init_agent, View::kVisible));
    });
  }
  d.take("gl");
  d.take_prefixed("sync_restrict::");  // Only shared memory is checked, so this restricts nothing.
  const Ordering ordering = d.ordering();
  return each_thread([ordering](Thread& t) {
    if (ordering.acquires || !ordering.has_semantics) t.view.merge(t.unacquired);
    if (ordering.releases || !ordering.has_semantics) t.released = t.view;
  });
}

}  // namespace

void try_open(Barrier& barrier, Cta& cta) {
  if (barrier.arrived.empty()) return;
  const u32 warps = std::count_if(cta.warps.begin(), cta.warps.end(),
                                  [&](const Warp& warp) { return has_arrived(barrier, warp); });
  if (barrier.threads ? warps * kWarpSize >= barrier.threads : all_have_arrived(barrier, cta)) {
    open_barrier(barrier);
  }
}

void try_open_cluster_barrier(Cluster& cluster) {
  Barrier& barrier = cluster.barrier;
  if (barrier.arrived.empty()) return;
  for (const Cta& cta : cluster.ctas) {
    if (!all_have_arrived(barrier, cta)) return;
  }
  for (const Cta& cta : cluster.ctas) barrier.next->view.merge(cta.at_exit);
  open_barrier(barrier);
}

Handler decode_barrier(Decoder& d) {
  if (d.is("barrier") && d.take("cluster")) return cluster_barrier(d);
  if (d.is("bar") || d.is("barrier")) return cta_barrier(d);
  if (d.is("fence") || d.is("membar")) return fence(d);
  return {};
}

}  // namespace emu
