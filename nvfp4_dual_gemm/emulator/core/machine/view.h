// What a thread can be sure has happened: vector clocks, one for each degree of certainty.
//
// An agent is anything whose events come in order: a thread, the phases of an mbarrier, the
// tcgen05 operations of a thread. Views travel along synchronisation and nothing else, so a race
// shows whichever of its two sides happened to run first.
#pragma once

#include <algorithm>
#include <vector>

#include "fault.h"

namespace emu {

struct Instruction;
struct Thread;

struct Site {
  Thread* thread = nullptr;
  const Instruction* instruction = nullptr;
};

// No view knows any event of this agent. Copies in flight belong to it.
constexpr u32 kNoAgent = 0;

struct Event {
  enum Unit : u8 {
    kWeak,           // An ordinary access.
    kStrong,         // An atomic, volatile, relaxed, acquiring or releasing one.
    kAlloc,          // tcgen05.alloc, which writes its result like an ordinary store.
    kMbarrierInit,   // Nothing else may touch these bytes until mbarrier.inval.
    kBulkCopy,       // From here on, shared memory is reached through the async proxy.
    kTensorCopy,     // tcgen05.cp, and the commits in the same queue
    kMma,            // tcgen05.mma
    kTensorTransfer  // tcgen05.ld and st
  };
  Site site;
  u32 agent, time;
  Unit unit;
  bool repeats = false;  // A store of what another thread is storing there at the same time.
  u64 accumulator = 0;   // An MMA's address and shape: equal ones are pipelined.

  bool is_async() const { return unit >= kBulkCopy; }
};

class View {
 public:
  enum Degree {
    kExecuted,   // It is over. Any synchronisation passes this on, even a relaxed one.
    kPublished,  // And a tcgen05.fence::before_thread_sync or a commit has followed it.
    kVisible,    // Its writes can be read. Only a release and an acquire pass this on.
    kProxied,    // And a fence.proxy.async has followed it.
    kDegrees
  };
  enum Part { kOrder = 1, kMemory = 2, kAll = 3 };  // The first two degrees, the last two.

  u32 time(u32 agent, Degree degree) const {
    const size_t at = agent * kDegrees + degree;
    return at < times_.size() ? times_[at] : 0;
  }
  bool knows(const Event& event, Degree degree = kExecuted) const {
    return time(event.agent, degree) >= event.time;
  }

  void learn(u32 agent, u32 when, Degree degree) {
    if (times_.size() <= agent * kDegrees) times_.resize((agent + 1) * kDegrees);
    u32& known = times_[agent * kDegrees + degree];
    known = std::max(known, when);
  }
  void witness(u32 agent, u32 when) {
    learn(agent, when, kExecuted);
    learn(agent, when, kVisible);
  }

  void merge(const View& other, Part part = kAll);
  void promote(Degree from, Degree to);  // What a fence does.

 private:
  std::vector<u32> times_;
};

}  // namespace emu
