// cp.async in all its forms: per thread, bulk, and through a tensor map. Accesses are checked when
// a copy is issued; its bytes move when it completes.
#include "isa/mbarrier.h"
#include "isa/reduction.h"
#include "isa/tensor_map.h"

namespace emu {
namespace {

// What a load puts outside the tensor in place of zeros, in every 16 bits, if the map asks for NaN.
constexpr u8 kNanFill[16] = {0xF7, 0x7F, 0xF7, 0x7F, 0xF7, 0x7F, 0xF7, 0x7F,
                             0xF7, 0x7F, 0xF7, 0x7F, 0xF7, 0x7F, 0xF7, 0x7F};
constexpr u8 kZeroFill[16] = {};

// The global side of a bulk copy.
struct Box {
  std::vector<Run> runs;
  u32 swizzle_bytes = 0;
  const u8* fill = kZeroFill;
  Type element_type;

  // Calls action(place, global or null, bytes) for pieces that no swizzle splits.
  template <class Action>
  void for_each_chunk(Place start, Action action) const {
    for (const Run& run : runs) {
      for (u32 done = 0, bytes; done < run.bytes; done += bytes) {
        const u32 offset = start.offset + run.shared + done;
        bytes = std::min(run.bytes - done, 16 - offset % 16);
        action(Place{start.cta, swizzle(offset, swizzle_bytes)},
               reinterpret_cast<u8*>(run.global ? run.global + done : 0), bytes);
      }
    }
  }
};

void check_window(Thread& t, const TensorMap& map, const Box& box) {
  const auto outside = [](const Run& run) { return !run.global; };
  if (!(map.flags & TensorMap::kLargeWindowFlag)) return;
  if (std::none_of(box.runs.begin(), box.runs.end(), outside)) return;
  try {
    touch_global(t, map.base, TensorMap::kLargeWindowBytes, false);
  } catch (Fault& found) {
    found.message =
        "a box leaves its tensor while bit 85 of its map is set, which allows " + found.message;
    throw;
  }
}

struct Bulk {
  const Operand* op;
  int rank;  // Zero without a tensor map.
  Space shared_space;
  bool multicasts;
  int cta_group;
  Reduction reduce;

  u32 size(Thread& t) const {
    check_alignment(u32(t.get(op[2])), 16, "the size of a bulk copy");
    return t.get(op[2]);
  }

  Place shared(Thread& t, const Operand& address, Space space) const {
    const Place place = locate(t, space, t.get(address));
    check_alignment(place.offset, rank ? 128 : 16, "the shared address of a bulk copy");
    return place;
  }

  Box box(Thread& t, const Operand& address, bool writes) const {
    Box box;
    if (rank) {
      TensorMap map;
      check_alignment(t.get(address), 64, "a tensor map's address");
      std::memcpy(&map, touch_global(t, t.get(address), 128, false), sizeof map);
      if (map.magic != TensorMap::kMagic)
        fault("tensor-map", "the operand is not an encoded tensor map");
      if (map.rank != rank)
        fault("tensor-map", "a map of rank ", map.rank, " is used with rank ", rank);
      i32 corner[TensorMap::kMaxRank];
      for (int dim = 0; dim < rank; ++dim) {
        corner[dim] = t.get(address.parts[dim]);
        if (writes && corner[dim] < 0)
          fault("tensor-map", "a store has the coordinate ", corner[dim]);
      }
      box = {map.runs(corner, writes), map.swizzle_bytes, map.fills_nan ? kNanFill : kZeroFill,
             *parse_type(map.element_type)};
      if (!writes) check_window(t, map, box);
    } else {
      check_alignment(t.get(address), 16, "the global address of a bulk copy");
      touch_global(t, t.get(address), size(t), writes);
      box = {{{t.get(address), 0, size(t)}}, 0, kZeroFill, reduce.type};
    }
    for (const Run& run : box.runs) {
      if (run.global) touch_global(t, run.global, run.bytes, writes);
    }
    return box;
  }
};

void count_load(Thread& t, Cta& receiver, u64 bytes) {
  receiver.counts.smem_fill_bytes += bytes;
  u64& fewest = t.cta().counts.instructions_before_first_load;
  if (!fewest || t.warp->instructions - 1 < fewest) fewest = t.warp->instructions - 1;
}

void load_into(Thread& t, const std::shared_ptr<const Box>& box, Place to, Place mbarrier) {
  const Transaction transaction(t, mbarrier, Event::kBulkCopy);
  u32 total = 0;
  box->for_each_chunk(to, [&](Place place, u8*, u32 bytes) {
    touch_shared(place, bytes, *transaction.event, true);
    total += bytes;
  });
  count_load(t, *to.cta, total);
  t.cluster().defer(nullptr, [=] {
    box->for_each_chunk(to, [&](Place place, u8* global, u32 bytes) {
      std::memcpy(place.data(), global ? global : box->fill, bytes);
    });
    transaction.complete(total);
  });
}

void bulk_load(Thread& t, const Bulk& bulk) {
  const Operand* signal = bulk.op + (bulk.rank ? 2 : 3);
  const Place to = bulk.shared(t, bulk.op[0], bulk.shared_space);
  const Place mbarrier = locate(t, Space::kCluster, t.get(*signal));
  const auto box = std::make_shared<const Box>(bulk.box(t, bulk.op[1], false));
  const u32 peer_bit = bulk.cta_group - 1;
  if (!bulk.multicasts) {
    if ((to.cta->rank ^ mbarrier.cta->rank) & ~peer_bit) {
      fault("mbarrier", "a copy to CTA rank ", to.cta->rank, " cannot signal rank ",
            mbarrier.cta->rank);
    }
    return load_into(t, box, to, mbarrier);
  }
  for (u32 rank = 0, mask = u16(t.get(signal[1])); mask >> rank; ++rank) {
    if (!(mask >> rank & 1)) continue;
    // In a pair, the bytes count for the member on the same side as the mbarrier named.
    Cta& signalled = t.cta().sibling((rank & ~peer_bit) | (mbarrier.cta->rank & peer_bit));
    load_into(t, box, {&t.cta().sibling(rank), to.offset}, {&signalled, mbarrier.offset});
  }
}

void transfer(u8* to, const u8* from, u32 bytes, const Reduction& reduce) {
  if (reduce.operation == Reduction::kNone) return void(std::memmove(to, from, bytes));
  for (u32 at = 0, step = reduce.bytes(); at < bytes; at += step) {
    write_word(to + at, reduce(read_word(to + at, step), read_word(from + at, step)), step);
  }
}

void bulk_store(Thread& t, const Bulk& bulk) {
  const Place from = bulk.shared(t, bulk.op[1], bulk.shared_space);
  const Box box = bulk.box(t, bulk.op[0], true);
  const Event& event = t.new_event(Event::kBulkCopy, t.bulk_stores);
  box.for_each_chunk(from, [&](Place place, u8* global, u32 bytes) {
    if (global) touch_shared(place, bytes, event, false);
  });
  for (const Run& run : box.runs) {
    if (!run.global) continue;
    const Launch& launch = t.cluster().launch;
    const u64 last = run.global + run.bytes - 1;
    Counts& counts = t.cta().counts;
    counts.store_bytes += run.bytes;
    counts.store_sectors += last / kSectorBytes - run.global / kSectorBytes + 1;
    if (t.cta().is_in_tail(t)) {
      counts.tail_store_requests += launch.line_of(last) - launch.line_of(run.global) + 1;
    }
  }
  Reduction reduce = bulk.reduce;
  reduce.type = box.element_type;
  t.cluster().defer(&t.bulk_stores, [=] {
    box.for_each_chunk(from, [&](Place place, u8* global, u32 bytes) {
      if (global) transfer(global, place.data(), bytes, reduce);
    });
  });
}

void bulk_send(Thread& t, const Bulk& bulk) {
  const Place to = bulk.shared(t, bulk.op[0], Space::kCluster);
  const Place from = bulk.shared(t, bulk.op[1], Space::kShared);
  const Place mbarrier = locate(t, Space::kCluster, t.get(bulk.op[3]));
  if (to.cta != mbarrier.cta) fault("mbarrier", "the mbarrier must be in the CTA written to");
  const u32 bytes = bulk.size(t);
  const Transaction transaction(t, mbarrier, Event::kBulkCopy);
  touch_shared(from, bytes, *transaction.event, false);
  touch_shared(to, bytes, *transaction.event, true);
  to.cta->counts.smem_fill_bytes += bytes;
  t.cluster().defer(nullptr, [=] {
    transfer(to.data(), from.data(), bytes, bulk.reduce);
    transaction.complete(bytes);
  });
}

Handler bulk_copy(Decoder& d) {
  Bulk bulk{d.operands};
  bulk.rank = d.take("tensor") ? d.choose({"1d", "2d", "3d", "4d", "5d"}) + 1 : 0;
  d.take("tile"), d.take("L2::cache_hint");
  const bool global = d.take("global");
  if (d.take("prefetch")) return d.take("L2"), do_nothing();
  if (d.take("reduce")) bulk.reduce = Reduction(d), d.program.clusters_communicate |= global;
  bulk.multicasts = d.take("multicast::cluster");
  bulk.cta_group = d.cta_group();
  bulk.shared_space = d.space();
  if (!global) d.space();
  const bool in_group = d.choose({"mbarrier::complete_tx::bytes", "bulk_group"}, 0);
  const auto issue = in_group ? bulk_store : global ? bulk_load : bulk_send;
  return each_thread([=](Thread& t) { issue(t, bulk); });
}

Handler thread_copy(Decoder& d) {
  d.take("global"), d.space(), d.choose({"ca", "cg"});
  const bool has_limit = d.count - d.take("L2::cache_hint") > 3;
  d.take_prefixed("L2::");
  return each_thread([=, op = d.operands](Thread& t) {
    const u32 bytes = t.get(op[2]);
    // The limit is a size, or a predicate that says to read nothing.
    const u32 real = !has_limit        ? bytes
                     : op[3].mask == 1 ? (t.get(op[3]) ? 0 : bytes)
                                       : t.get(op[3]);
    if (real > bytes) fault("out-of-bounds", "a copy of ", bytes, " bytes reads ", real);
    const Place to = locate(t, Space::kShared, t.get(op[0]));
    check_alignment(to.offset | t.get(op[1]), bytes, "each address of a copy");
    const u8* from = real ? touch_global(t, t.get(op[1]), real, false) : kZeroFill;
    touch_shared(to, bytes, t.new_event(Event::kWeak, t.copies), true);
    count_load(t, t.cta(), bytes);
    t.cluster().defer(&t.copies,
                      [=] { std::fill_n(std::copy_n(from, real, to.data()), bytes - real, 0); });
  });
}

Handler arrive_after_copies(Decoder& d) {
  d.take("arrive"), d.type();
  return each_thread([op = d.operands, counts = d.take("noinc"), space = d.space()](Thread& t) {
    const Place place = locate(t, space, t.get(op[0]));
    find_mbarrier(t, place).pending += !counts;
    View view = t.view;
    const Event& event = t.new_event(Event::kWeak, t.copies);
    view.witness(event.agent, event.time);
    t.cluster().defer(&t.copies, [=, &t] { arrive(find_mbarrier(t, place), view, 1, false); });
  });
}

void wait_for_groups(Thread& t, Queue& queue, size_t spared) {
  if (queue.groups.size() <= spared) return;
  const u32 needed = queue.groups[queue.groups.size() - 1 - spared];
  if (queue.finished < needed) return t.sleep_and_retry(queue.advanced);
  t.view.witness(queue.agent, needed);
}

}  // namespace

Handler decode_async_copy(Decoder& d) {
  if (!d.is("cp") || !d.take("async")) return {};
  const bool is_bulk = d.take("bulk");
  Queue Thread::* queue = is_bulk ? &Thread::bulk_stores : &Thread::copies;
  if (d.take("commit_group")) {
    return each_thread([=](Thread& t) { (t.*queue).groups.push_back((t.*queue).issued); });
  }
  if (const int wait = d.choose({"wait_group", "wait_all"}); wait >= 0) {
    d.take("read");
    return each_thread([=, op = d.operands](Thread& t) {
      if (wait == 1) (t.*queue).groups.push_back((t.*queue).issued);
      wait_for_groups(t, t.*queue, wait == 1 ? 0 : t.get(op[0]));
    });
  }
  if (is_bulk) return bulk_copy(d);
  return d.take("mbarrier") ? arrive_after_copies(d) : thread_copy(d);
}

}  // namespace emu
