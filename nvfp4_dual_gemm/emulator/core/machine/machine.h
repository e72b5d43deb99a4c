// The state of one cluster: its CTAs, their warps and threads, and the work in flight.
#pragma once

#include <cstdlib>
#include <memory>

#include "machine/launch.h"
#include "machine/shadow.h"

namespace emu {

struct Cta;
struct Cluster;

constexpr int kWarpSize = 32;
constexpr Lanes kAllLanes = ~Lanes{0};
constexpr u32 kTmemLanes = 128, kTmemColumns = 512;
constexpr u32 kTmemBand = 16;  // No access is finer than this many lanes.

// Something that threads sleep on.
struct Signal {
  std::vector<Thread*> sleepers;
  void wake();
};

// Asynchronous operations of one thread that complete in order.
struct Queue {
  u32 agent = kNoAgent;
  u32 issued = 0, finished = 0;
  std::vector<u32> groups;  // `issued` at each commit_group.
  Signal advanced;
};

// What one round of a barrier passes on.
struct Opening {
  View view;
  u32 votes = 0, voters = 0;
};

struct Thread {
  Warp* warp;
  int lane;
  u32 pc = 0;
  u64* registers;  // Interleaved with the other lanes'.
  bool carry = false;
  std::vector<u8> local;

  const Signal* asleep_on = nullptr;
  const Instruction* asleep_at = nullptr;
  bool may_time_out = false;
  std::map<const Instruction*, std::pair<u64, u64>> polls;  // The last address and value of each.
  std::shared_ptr<Opening> awaited_opening, awaited_cluster_opening;

  u32 agent = kNoAgent, init_agent = kNoAgent;
  View view;
  View released;    // As of its last releasing fence: what a relaxed signal passes on.
  View unacquired;  // From relaxed waits, until an acquiring fence.
  View fenced;      // As of its last tcgen05.fence::after_thread_sync.
  Queue tensor_ops, bulk_stores, copies;
  std::optional<u64> collected_a;  // The operand in the MMA's collector buffer.

  u64 get(const Operand& operand) const {
    return (registers[operand.reg * kWarpSize] + operand.constant) ^ operand.negated;
  }
  void set(const Operand& operand, u64 value) {
    registers[operand.reg * kWarpSize] = value & operand.mask;
  }
  Cta& cta() const;
  Cluster& cluster() const;
  bool has_waited() const;  // For the grid before, or has heard from a thread that has.

  void sleep(Signal& signal);            // Goes on with the next instruction when woken.
  void sleep_and_retry(Signal& signal);  // Repeats this one.
  void wake();
  // Notes the result of a poll. True if it is the same as last time, so the thread is spinning.
  bool repeats_poll(u64 address, u64 value);
  void exit();

  Event& new_event(Event::Unit unit, u32& of_agent);  // One that is over at once.
  Event& new_event(Event::Unit unit, Queue& queue);   // One that is not.
  void release(View& into, bool relaxed) const;
  void acquire(const View& from, bool relaxed);
};

struct Warp {
  Cta* cta;
  int index;
  Thread threads[kWarpSize];
  std::unique_ptr<u64, void (*)(void*)> registers{nullptr, std::free};
  Lanes live = 0, asleep = 0;
  u64 instructions = 0;
  Signal gathering;  // Lanes wait here for the others at a warp-wide instruction.
  u32 alloc_agent = kNoAgent;
  Queue tmem_loads, tmem_stores, waits;

  Lanes ready() const { return live & ~asleep; }
  Thread& first(Lanes lanes) { return threads[__builtin_ctz(lanes)]; }
  template <class Action>
  void for_each(Lanes lanes, Action action) {
    for (; lanes; lanes &= lanes - 1) action(first(lanes));
  }
  // The lanes that run this instruction together, or none while some of `members` are to come.
  Lanes gather(Lanes arriving, Lanes members);
  void step();
};

struct Mbarrier {
  u32 offset;
  const Event* init;
  u32 agent;  // Its time is the number of phases completed.
  i64 expected, pending, bytes = 0;
  u32 phase = 0;
  View gathered, completed;
  bool gathered_remote = false, completed_remote = false;  // Whether another CTA took part.
  std::map<const Warp*, Event> first_waits;  // Those that have seen `phase`, for each warp.
  Signal flipped;
};

// bar.sync and barrier.cluster.
struct Barrier {
  std::map<const Warp*, Lanes> arrived;
  u32 threads = 0;  // Zero: all that have not exited.
  std::shared_ptr<Opening> next = std::make_shared<Opening>();
  Signal opened;
};

struct Allocation {
  u32 column, columns;
  const Event* event;
  bool result_was_read = false;
  std::optional<Site> freed;
};

struct Cta {
  Cluster* cluster;
  u32 rank;
  Dim3 id;
  std::deque<Warp> warps;
  u32 live_threads = 0;
  u32 start_agent;
  View at_exit;                        // All that its threads knew as they left.
  std::vector<const Event*> visitors;  // Asynchronous and remote accesses, which it must outlive.

  std::vector<u8> shared;
  Shadow shared_shadow{0};
  std::map<u32, Mbarrier> mbarriers;
  Barrier barriers[16];

  std::vector<u32> tmem;  // Lane by lane. Empty until the first allocation.
  Shadow tmem_shadow{0};
  std::vector<Allocation> allocations;
  std::map<u32, Site> early_reads;  // Of words that the first allocation may yet write.
  bool relinquished = false;
  Signal tmem_freed;
  Signal peer_arrived;  // A pair allocates and frees together.
  std::function<void()> awaiting_peer;

  Counts counts;
  const Event* last_mma = nullptr;

  bool is_in_tail(const Thread& t) const { return last_mma && t.view.knows(*last_mma); }
  Cta& sibling(u32 other_rank) const;  // Faults if the cluster has no such CTA.
};

struct Task {
  Site site;
  Queue* queue;  // Null: it may overtake any other.
  std::function<void()> finish;
};

struct Cluster {
  Cluster(const Launch& launch, u64 index);

  // Runs until all threads have exited (true), or none can go on (false).
  bool run();
  Fault deadlock();
  // Where clusters take over from others: the next that would start on these same SMs.
  std::optional<u64> take_successor();

  u32 agent(u32& slot) { return slot = slot == kNoAgent ? agents++ : slot; }
  void defer(Queue* queue, std::function<void()> finish);
  u64 random();

  template <class... Pieces>
  void depart(const char* kind, const Pieces&... pieces) {
    if (!outcome.departures.count(kind)) add_departure(kind, {Piece(pieces)...});
  }
  void add_departure(const char* kind, std::initializer_list<Piece> pieces);

  const Launch& launch;
  u64 latest_index;  // Its own, or that of the last one taken over.
  std::deque<Cta> ctas;
  Barrier barrier;
  std::deque<Task> tasks;
  std::deque<Event> events;
  std::map<const u8*, View> flags;  // What strong stores to shared memory have released.
  Signal memory_changed;
  Site site;  // What is running now.
  u32 agents = kNoAgent + 1;
  u32 earlier_grid_agent = kNoAgent;
  u64 progress = 0;  // Grows with anything that might end a spin.
  u64 instruction_limit;
  u64 random_state;
  Outcome outcome;
};

inline Cta& Thread::cta() const { return *warp->cta; }
inline Cluster& Thread::cluster() const { return *warp->cta->cluster; }
inline bool Thread::has_waited() const {
  return view.time(cluster().earlier_grid_agent, View::kExecuted);
}

// Opens `barrier` if all that it waits for have arrived or exited.
void try_open(Barrier& barrier, Cta& cta);
void try_open_cluster_barrier(Cluster& cluster);

}  // namespace emu
