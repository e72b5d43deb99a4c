#include "isa/mbarrier.h"

#include <utility>

namespace emu {
namespace {

constexpr i64 kLargestCount = (1 << 20) - 1;

// Whoever does not know that the last phase has ended might as well have landed in it.
void join_phase(Mbarrier& mbarrier, const View& view, bool remote, const char* what) {
  if (view.time(mbarrier.agent, View::kExecuted) < mbarrier.phase) {
    fault("mbarrier", what, " in phase ", mbarrier.phase, " of the mbarrier at ",
          Hex{mbarrier.offset}, " is not ordered after a wait on the phase before");
  }
  mbarrier.gathered.merge(view);
  mbarrier.gathered_remote |= remote;
}

// A parity holds for one phase only, so that phase may not end before its waiters have looked.
// Any lane speaks for its warp.
void note_wait(Mbarrier& mbarrier, Thread& t) {
  Queue& waits = t.warp->waits;
  const Event wait{t.cluster().site, t.cluster().agent(waits.agent), ++waits.issued,
                   Event::kStrong};
  t.view.learn(wait.agent, wait.time, View::kExecuted);
  mbarrier.first_waits.try_emplace(t.warp, wait);
}

void end_phase_if_due(Mbarrier& mbarrier) {
  if (mbarrier.pending || mbarrier.bytes) return;
  for (const auto& [warp, wait] : std::exchange(mbarrier.first_waits, {})) {
    if (mbarrier.gathered.knows(wait)) continue;
    fault("mbarrier", "phase ", mbarrier.phase, " of the mbarrier at ", Hex{mbarrier.offset},
          " may end too early, and leave two phases behind the wait\n    of ", wait.site);
  }
  mbarrier.pending = mbarrier.expected;
  mbarrier.completed = std::exchange(mbarrier.gathered, {});
  mbarrier.completed_remote = std::exchange(mbarrier.gathered_remote, false);
  mbarrier.completed.witness(mbarrier.agent, ++mbarrier.phase);
  mbarrier.flipped.wake();
}

void add_bytes(Mbarrier& mbarrier, i64 bytes) {
  if (std::abs(mbarrier.bytes += bytes) <= kLargestCount) return;
  fault("mbarrier", "the byte count must stay within 2^20 - 1, but reaches ", mbarrier.bytes);
}

Place locate_own(Thread& t, Space space, u64 address) {
  const Place place = locate(t, space, address);
  if (place.cta != &t.cta()) fault("mbarrier", "the mbarrier must be in the thread's own CTA");
  return place;
}

Handler initialise(Decoder& d, Space space) {
  return each_thread([space, op = d.operands](Thread& t) {
    const Place place = locate_own(t, space, t.get(op[0]));
    const i64 count = u32(t.get(op[1]));
    check_alignment(place.offset, 8, "an mbarrier's address");
    if (count < 1 || count > kLargestCount) {
      fault("mbarrier", "the arrival count must be 1 to 2^20 - 1, but is ", count);
    }
    const Event& event = t.new_event(Event::kMbarrierInit, t.init_agent);
    touch_shared(place, 8, event, true);
    place.cta->mbarriers[place.offset] = {place.offset, &event, t.cluster().agents++, count, count};
  });
}

Handler invalidate(Decoder& d, Space space) {
  return each_thread([space, op = d.operands](Thread& t) {
    const Place place = locate_own(t, space, t.get(op[0]));
    find_mbarrier(t, place).flipped.wake();
    place.cta->mbarriers.erase(place.offset);
    place.cta->shared_shadow.forget(place.offset, 8);
  });
}

// arrive, arrive_drop, expect_tx and complete_tx.
Handler signal(Decoder& d, Space space, Ordering ordering) {
  const int arrival = d.choose({"arrive", "arrive_drop"});
  const int byte_sign = d.take("expect_tx") ? 1 : d.take("complete_tx") ? -1 : 0;
  const bool arrives = arrival >= 0, must_not_complete = d.take("noComplete");
  const bool relaxed = !arrives || (ordering.has_semantics && !ordering.releases);
  if (!arrives && !byte_sign) d.refuse();
  const Operand *state = d.operands, *op = d.operands + arrives;
  const bool is_counted = d.count == 3 && !byte_sign;
  return each_thread([=](Thread& t) {
    const Place place = locate(t, space, t.get(op[0]));
    const bool remote = place.cta != &t.cta();
    if (remote) visit(*place.cta, t.new_event(Event::kStrong, t.agent));
    if (remote && ordering.cta_scope) {
      t.cluster().depart("cta-scope", "another CTA's mbarrier is signalled at CTA scope");
    }
    Mbarrier& mbarrier = find_mbarrier(t, place);
    const u32 phase = mbarrier.phase;
    const i64 count = !arrives ? 0 : is_counted ? u32(t.get(op[1])) : 1;
    if (byte_sign) add_bytes(mbarrier, byte_sign * i64{u32(t.get(op[1]))});
    if (arrival == 1) mbarrier.expected -= count;
    View passed;
    t.release(passed, relaxed);
    arrive(mbarrier, passed, count, remote);
    if (must_not_complete && mbarrier.phase != phase) fault("mbarrier", ".noComplete ends a phase");
    if (arrives) t.set(*state, phase);
    ++t.cluster().progress;
  });
}

// A poll that fails gives false once, as it may on hardware. From then on its thread sleeps.
Handler poll(Decoder& d, Space space, Ordering ordering) {
  d.take("parity");  // A state is a phase number, so its parity serves too.
  const bool relaxed = ordering.has_semantics && !ordering.acquires;
  return each_thread([=, op = d.operands](Thread& t) {
    Mbarrier& mbarrier = find_mbarrier(t, locate_own(t, space, t.get(op[1])));
    const bool is_over = (mbarrier.phase ^ t.get(op[2])) & 1;
    if (!is_over && t.repeats_poll(mbarrier.offset, mbarrier.phase)) {
      t.sleep_and_retry(mbarrier.flipped);
      t.may_time_out = true;
      return;
    }
    t.set(op[0], is_over);
    if (!is_over) return;
    t.acquire(mbarrier.completed, relaxed);
    note_wait(mbarrier, t);
    if (mbarrier.completed_remote && ordering.cta_scope) {
      t.cluster().depart("cta-scope", "a phase that another CTA signals is awaited at CTA scope");
    }
  });
}

}  // namespace

Mbarrier& find_mbarrier(Thread& thread, Place place) {
  const auto found = place.cta->mbarriers.find(place.offset);
  if (found == place.cta->mbarriers.end()) {
    fault("mbarrier", "no mbarrier has been initialised at ", Hex{place.offset}, " in CTA rank ",
          place.cta->rank);
  }
  const Event& init = *found->second.init;
  if (!thread.view.knows(init)) {
    thread.cluster().depart("unsynchronised-init",
                            "a use of an mbarrier is not ordered after its initialisation\n    in ",
                            init.site);
  } else if (!thread.view.knows(init, View::kVisible)) {
    thread.cluster().depart("init-fence", "an mbarrier is used with no release and acquire after",
                            " its initialisation\n    in ", init.site);
  }
  return found->second;
}

void arrive(Mbarrier& mbarrier, const View& view, i64 count, bool remote) {
  join_phase(mbarrier, view, remote, "an arrival");
  if ((mbarrier.pending -= count) < 0) {
    fault("mbarrier", "phase ", mbarrier.phase, " of the mbarrier at ", Hex{mbarrier.offset},
          " gets more than its ", mbarrier.expected, " arrivals, with ", mbarrier.bytes,
          " bytes outstanding");
  }
  end_phase_if_due(mbarrier);
}

Transaction::Transaction(Thread& issuer, Place mbarrier, Event::Unit unit) : place(mbarrier) {
  Cluster& cluster = issuer.cluster();
  event = &cluster.events.emplace_back(Event{cluster.site, kNoAgent, 1, unit});
  visit(*place.cta, *event);
  find_mbarrier(issuer, place);
  order.merge(issuer.view, View::kOrder);
}

void Transaction::complete(u32 bytes) const {
  Thread& issuer = *event->site.thread;
  Mbarrier& mbarrier = find_mbarrier(issuer, place);
  join_phase(mbarrier, order, place.cta != &issuer.cta(), "a copy that ends");
  event->agent = mbarrier.agent;
  event->time = mbarrier.phase + 1;
  add_bytes(mbarrier, -i64{bytes});
  end_phase_if_due(mbarrier);
}

Handler decode_mbarrier(Decoder& d) {
  if (!d.is("mbarrier")) return {};
  const Space space = d.space();
  const Ordering ordering = d.ordering();
  d.type();
  if (d.take("init")) return initialise(d, space);
  if (d.take("inval")) return invalidate(d, space);
  if (d.choose({"try_wait", "test_wait"}) >= 0) return poll(d, space, ordering);
  return signal(d, space, ordering);
}

}  // namespace emu
