// For each cell of a memory, its last write and the reads since.
#pragma once

#include "machine/view.h"

namespace emu {

class Shadow {
 public:
  explicit Shadow(size_t cells) : cells_(cells), histories_(1) {}

  // Calls check(cell, earlier, earlier_wrote) for the accesses that conflict with this one, then
  // records it. A read of a cell that nothing has written is checked against a null event.
  template <class Check>
  void access(u32 first, u32 count, const Event& event, bool writes, Check check) {
    for (u32 at = first, end = first + count; at < end;) {
      const u32 before = cells_[at];
      const bool same_access = &event == last_.event && writes == last_.writes;
      if (!same_access || before != last_.before) {
        inspect(at, before, &event, writes, check);
        const u32 after = same_access && writes ? last_.after : extend(before, event, writes);
        last_ = {&event, writes, before, after};
      }
      for (const u32 after = last_.after; at < end && cells_[at] == before;) cells_[at++] = after;
    }
  }

  // Checks as a write would, and records nothing.
  template <class Check>
  void review(u32 first, u32 count, Check check) const {
    for (u32 at = first; at < first + count; ++at) inspect(at, cells_[at], nullptr, true, check);
  }

  bool is_blank(u32 first, u32 count) const {
    return std::all_of(&cells_[first], &cells_[first] + count,
                       [](u32 history) { return !history; });
  }

  // The one write that all of these cells come from, if there is one.
  const Event* sole_write(u32 first, u32 count) const {
    const Event* write = histories_[cells_[first]].write;
    for (u32 at = first; at < first + count; ++at) {
      if (histories_[cells_[at]].write != write) return nullptr;
    }
    return write;
  }

  // Records a store that repeats the last write, and checks it as if it had come in that one's
  // place. It is kept among the reads, since the next write must wait for it and no read need.
  template <class Check>
  void repeat(u32 first, u32 count, const Event& event, Check check) {
    for (u32 at = first; at < first + count; ++at) {
      const History* past = &histories_[cells_[at]];
      while (past->read) past = &histories_[past->earlier];
      inspect(at, past->earlier, &event, true, check);
    }
    access(first, count, event, false, [](u32, const Event*, bool) {});
  }

  // A repeat of the cell's last write that `view` can see.
  const Event* visible_repeat(u32 cell, const View& view) const {
    for (const History* past = &histories_[cells_[cell]]; past->read;
         past = &histories_[past->earlier]) {
      if (past->read->repeats && view.knows(*past->read, View::kVisible)) return past->read;
    }
    return nullptr;
  }

  void forget(u32 first, u32 count) { std::fill_n(&cells_[first], count, 0); }

 private:
  // Cells with the same past share a history, so a tile costs one check and not one for each byte.
  struct History {
    const Event* write = nullptr;
    const Event* read = nullptr;
    u32 earlier = 0;  // The history before that read, or with no read, before the write.
  };

  template <class Check>
  void inspect(u32 cell, u32 history, const Event* event, bool writes, Check check) const {
    const History* past = &histories_[history];
    if (writes && past->read) {
      for (; past->read; past = &histories_[past->earlier]) {
        if (past->read != event) check(cell, past->read, false);
      }
      // Those reads came after the write. Only an ordinary one could still lack a proxy fence.
      if (past->write->is_async()) return;
    }
    if (past->write ? past->write != event : !writes) check(cell, past->write, true);
  }

  u32 extend(u32 history, const Event& event, bool writes) {
    const History past = histories_[history];
    // An agent's later read stands for its earlier one.
    const bool supersedes = past.read && !past.read->repeats && past.read->agent == event.agent &&
                            event.agent != kNoAgent;
    histories_.push_back(writes ? History{&event, nullptr, history}
                                : History{past.write, &event, supersedes ? past.earlier : history});
    return histories_.size() - 1;
  }

  std::vector<u32> cells_;
  std::vector<History> histories_;
  struct {
    const Event* event = nullptr;
    bool writes = false;
    u32 before = 0, after = 0;
  } last_;
};

}  // namespace emu
