// Synchronous accesses to memory: loads, stores, atomics and matrix fragments.
#include "isa/mbarrier.h"
#include "isa/reduction.h"

namespace emu {
namespace {

struct Target {
  u8* data;
  Space space;  // kGlobal, kShared or kLocal.
};

// A plain store says what it has `stored`.
Target reach(Thread& t, Space space, u64 address, u32 bytes, bool writes, bool strong,
             const u8* stored = nullptr) {
  check_alignment(address, bytes, "the address");
  const u64 window = space == Space::kGeneric ? address >> 32 << 32 : 0;
  if (space == Space::kLocal || window == kLocalWindow) {
    if (u64{u32(address)} + bytes > t.local.size()) {
      fault("out-of-bounds", "byte ", u32(address), " of ", t.local.size(), " of local memory");
    }
    return {&t.local[u32(address)], Space::kLocal};
  }
  if (space == Space::kShared || space == Space::kCluster || window == kSharedWindow) {
    Event& event = t.new_event(strong ? Event::kStrong : Event::kWeak, t.agent);
    const Place place = locate(t, space, address);
    return {stored ? store_shared(place, stored, bytes, event)
                   : touch_shared(place, bytes, event, writes),
            Space::kShared};
  }
  return {touch_global(t, address, bytes, writes), Space::kGlobal};
}

// A strong access to shared memory passes views on. Global memory has no shadow to check them by.
void synchronise(Thread& t, Target target, Ordering ordering, bool reads, bool writes) {
  if (target.space != Space::kShared) return;
  View& flag = t.cluster().flags[target.data];
  if (reads) t.acquire(flag, !ordering.acquires);
  if (writes) t.release(flag, !ordering.releases);
}

void rest_if_spinning(Thread& t, Target target, u64 value) {
  if (!t.repeats_poll(reinterpret_cast<u64>(target.data), value)) return;
  t.sleep(t.cluster().memory_changed);
  t.may_time_out = true;
}

void write_target(Thread& t, Target target, u64 word, int bytes) {
  if (target.space != Space::kLocal && read_word(target.data, bytes) != field(word, 0, 8 * bytes)) {
    ++t.cluster().progress;
    t.cluster().memory_changed.wake();
  }
  write_word(target.data, word, bytes);
}

void take_cache_hints(Decoder& d) {
  d.take("nc");
  d.choose({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  // ptxas has checked these, and none changes a value.
  while (!d.take_prefixed("L1::").empty() || !d.take_prefixed("L2::").empty()) continue;
}

Space space_of_access(Decoder& d, bool strong) {
  const Space space = d.space();
  d.program.clusters_communicate |= strong && (space == Space::kGlobal || space == Space::kGeneric);
  take_cache_hints(d);
  return space;
}

// The words that an access moves for the operand numbered `data`: how many, and of what type.
std::pair<int, Type> words_of(Decoder& d, size_t data) {
  const Type type = d.type();
  if (type.bits < 128) return {d.vector_length(), type};
  d.split_wide(data);
  return {2, Type{64}};
}

Handler load(Decoder& d) {
  const Ordering ordering = d.ordering();
  const Space space = space_of_access(d, ordering.strong);
  const auto words = words_of(d, 0);
  const Type type = words.second;
  const int length = words.first, bytes = type.bits * type.elements / 8;
  return each_thread([=, op = d.operands](Thread& t) {
    const Target from = reach(t, space, t.get(op[1]), length * bytes, false, ordering.strong);
    for (int i = 0; i < length; ++i) {
      const u64 word = read_word(from.data + i * bytes, bytes);
      t.set(part(op[0], i), type.is_signed ? type.extend(word) : word);
    }
    if (!ordering.strong) return;
    synchronise(t, from, ordering, true, false);
    rest_if_spinning(t, from, read_word(from.data, bytes));
  });
}

Handler store(Decoder& d) {
  const Ordering ordering = d.ordering();
  const Space space = space_of_access(d, ordering.strong);
  const auto words = words_of(d, 1);
  const Type type = words.second;
  const int length = words.first, bytes = type.bits * type.elements / 8;
  d.literals_as(type);
  return [=, op = d.operands](Warp& warp, Lanes lanes) {
    u64 addresses[kWarpSize], stores = 0;
    bool in_tail = false;
    warp.for_each(lanes, [&](Thread& t) {
      t.cluster().site.thread = &t;
      u8 data[64];
      for (int i = 0; i < length; ++i) write_word(data + i * bytes, t.get(part(op[1], i)), bytes);
      const Target to = reach(t, space, t.get(op[0]), length * bytes, true, ordering.strong, data);
      for (int i = 0; i < length; ++i) {
        write_target(t, {to.data + i * bytes, to.space}, t.get(part(op[1], i)), bytes);
      }
      if (ordering.strong) synchronise(t, to, ordering, false, true);
      if (to.space == Space::kGlobal) addresses[stores++] = t.get(op[0]);
      in_tail |= warp.cta->is_in_tail(t);
    });
    const Launch& launch = warp.cta->cluster->launch;
    std::sort(addresses, addresses + stores);
    for (u64 i = 0; i < stores; ++i) {
      const u64 previous = i ? addresses[i - 1] : 0;
      warp.cta->counts.store_bytes += addresses[i] != previous ? length * bytes : 0;
      warp.cta->counts.store_sectors += addresses[i] / kSectorBytes != previous / kSectorBytes;
      if (in_tail && launch.line_of(addresses[i]) != launch.line_of(previous)) {
        ++warp.cta->counts.tail_store_requests;
      }
    }
  };
}

// st.async, which reports to an mbarrier in the CTA that it writes to.
Handler store_async(Decoder& d) {
  if (!d.take("mbarrier::complete_tx::bytes")) d.refuse();
  d.ordering();
  const Space space = d.space();
  const auto words = words_of(d, 1);
  const int length = words.first, bytes = words.second.bits / 8;
  return each_thread([=, op = d.operands](Thread& t) {
    const Place to = locate(t, space, t.get(op[0])), mbarrier = locate(t, space, t.get(op[2]));
    if (to.cta != mbarrier.cta) fault("mbarrier", "the mbarrier must be in the CTA written to");
    check_alignment(to.offset, length * bytes, "the address");
    std::vector<u8> data(length * bytes);
    for (int i = 0; i < length; ++i) write_word(&data[i * bytes], t.get(part(op[1], i)), bytes);
    const Transaction transaction(t, mbarrier, Event::kWeak);
    touch_shared(to, data.size(), *transaction.event, true);
    t.cluster().defer(nullptr, [=] {
      std::memcpy(to.data(), data.data(), data.size());
      transaction.complete(data.size());
    });
  });
}

Handler atomic(Decoder& d) {
  const Ordering ordering = d.ordering();
  const Space space = space_of_access(d, true);
  const Reduction reduce(d);
  const int length = d.vector_length(), bytes = reduce.bytes();
  if (reduce.operation == Reduction::kNone || !bytes || bytes > 8) d.refuse();
  const Operand *result = d.is("atom") ? d.operands : nullptr, *op = d.operands + d.is("atom");
  return each_thread([=](Thread& t) {
    const Target at = reach(t, space, t.get(op[0]), length * bytes, true, true);
    const u64 replacement = reduce.operation == Reduction::kCas ? t.get(op[2]) : 0;
    const u64 first = read_word(at.data, bytes);
    for (int i = 0; i < length; ++i) {
      const u64 old = read_word(at.data + i * bytes, bytes);
      write_target(t, {at.data + i * bytes, at.space},
                   reduce(old, t.get(part(op[1], i)), replacement), bytes);
      if (result) t.set(part(*result, i), old);
    }
    synchronise(t, at, ordering, result != nullptr, true);
    if (result) rest_if_spinning(t, at, first);
  });
}

// ldmatrix and stmatrix. Lane 8i + r gives the address of row r of matrix i.
Handler move_matrices(Decoder& d) {
  if (!d.take("m8n8") || d.type().bits != 16) d.refuse();
  d.take("sync"), d.take("aligned");
  const bool stores = d.is("stmatrix"), transposes = d.take("trans");
  const int matrices = 1 << d.choose({"x1", "x2", "x4"}, 0);
  const Operand *address = d.operands + !stores, *fragment = d.operands + stores;
  return whole_warp([=, space = d.space()](Warp& warp, Lanes lanes) {
    u8* rows[kWarpSize];
    for (int lane = 0; lane < 8 * matrices; ++lane) {
      Thread& t = *(warp.cta->cluster->site.thread = &warp.threads[lane]);
      rows[lane] = reach(t, space, t.get(*address), 16, stores, false).data;
    }
    warp.for_each(lanes, [&](Thread& t) {
      for (int i = 0; i < matrices; ++i) {
        u64 word = stores ? t.get(part(*fragment, i)) : 0;
        for (int half = 0; half < 2; ++half) {
          const int row = t.lane / 4, column = t.lane % 4 * 2 + half;
          u8* cell = transposes ? rows[8 * i + column] + 2 * row : rows[8 * i + row] + 2 * column;
          if (stores) write_word(cell, word >> 16 * half, 2);
          word |= read_word(cell, 2) << 16 * half;
        }
        if (!stores) t.set(part(*fragment, i), word);
      }
    });
  });
}

}  // namespace

Handler decode_load_store(Decoder& d) {
  if (d.is("ld") || d.is("ldu")) return load(d);
  if (d.is("st")) return d.take("async") ? store_async(d) : store(d);
  if (d.is("atom") || d.is("red")) return atomic(d);
  if (d.is("ldmatrix") || d.is("stmatrix")) return move_matrices(d);
  if (d.is("prefetch") || d.is("prefetchu")) {
    d.space(), d.choose({"L1", "L2", "tensormap"}), take_cache_hints(d);
    return do_nothing();
  }
  if (d.is("createpolicy")) {
    d.choose({"fractional", "range", "cvt"}), d.take("L2"), d.space(), d.type(),
        take_cache_hints(d);
    return each_thread([op = d.operands](Thread& t) { t.set(op[0], 0); });
  }
  return {};
}

}  // namespace emu
