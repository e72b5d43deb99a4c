// tcgen05: allocating tensor memory, moving it to and from registers, and the fences.
#include <utility>

#include "isa/decoder.h"

namespace emu {
namespace {

// In a pair, the first warp to come waits for the other. That orders nothing: the manual only
// says that it may block, so a kernel must be right whether it does or not.
void with_peer(Warp& warp, Lanes lanes, int cta_group, const std::function<void()>& action) {
  Cta& cta = *warp.cta;
  if (cta_group == 1) return action();
  Cta& peer = cta.sibling(cta.rank ^ 1);
  if (!peer.live_threads) fault("cta-lifetime", "the peer has exited");
  if (!warp.first(lanes).view.time(peer.start_agent, View::kExecuted)) {
    // The wait below is for that very peer, so the columns come out the same whenever it starts.
    cta.cluster->depart("early-peer", "a pair allocates or frees before any cluster barrier");
  }
  Site& site = cta.cluster->site;
  if (peer.awaiting_peer) {
    const Site own = site;
    std::exchange(peer.awaiting_peer, nullptr)();
    peer.peer_arrived.wake();
    site = own;
    return action();
  }
  if (cta.awaiting_peer) fault("tmem", "two warps of one CTA allocate or free at once");
  cta.awaiting_peer = [action, &site, own = site] { site = own, action(); };
  warp.for_each(lanes, [&](Thread& t) { t.sleep(cta.peer_arrived); });
}

std::optional<u32> free_columns(const Cta& cta, u32 columns) {
  for (u32 first = 0; first < kTmemColumns; first += columns) {
    const auto overlaps = [&](const Allocation& a) {
      return !a.freed && a.column < first + columns && first < a.column + a.columns;
    };
    if (std::none_of(cta.allocations.begin(), cta.allocations.end(), overlaps)) return first;
  }
  return std::nullopt;
}

Handler allocate(Decoder& d) {
  d.type();
  return whole_warp(
      [op = d.operands, group = d.cta_group(), space = d.space()](Warp& warp, Lanes lanes) {
        Cta& cta = *warp.cta;
        const u32 columns = uniform_value(warp, lanes, op[1]);
        if (columns < 32 || columns > kTmemColumns || (columns & (columns - 1))) {
          fault("tmem", "the columns must be a power of two from 32 to 512, but are ", columns);
        }
        if (cta.relinquished) fault("tmem", "the CTA has relinquished its right to allocate");
        if (!cta.allocations.empty() && columns > cta.allocations.back().columns) {
          fault("tmem", "an allocation may not be larger than an earlier one");
        }
        const std::optional<u32> first = free_columns(cta, columns);
        if (!first)
          return warp.for_each(lanes, [&](Thread& t) { t.sleep_and_retry(cta.tmem_freed); });
        const Place result = locate(warp.first(lanes), space, uniform_value(warp, lanes, op[0]));
        check_alignment(result.offset, 4, "the address of the result");
        with_peer(warp, lanes, group, [=, &warp, &cta] {
          const Event& event = warp.first(lanes).new_event(Event::kAlloc, warp.alloc_agent);
          warp.for_each(lanes, [&](Thread& t) { t.view.witness(event.agent, event.time); });
          settle_early_reads(cta, *first == 0 ? result.offset : 0);
          std::memcpy(touch_shared(result, 4, event, true), &*first, 4);
          if (cta.tmem.empty()) {
            cta.tmem.resize(kTmemLanes * kTmemColumns);
            cta.tmem_shadow = Shadow(kTmemLanes / kTmemBand * kTmemColumns);
          }
          for (u32 band = 0; band < kTmemLanes / kTmemBand; ++band) {
            cta.tmem_shadow.forget(band * kTmemColumns + *first, columns);
          }
          cta.allocations.push_back({*first, columns, &event});
        });
      });
}

Allocation& find_allocation(Cta& cta, u32 address, u32 columns) {
  for (Allocation& allocation : cta.allocations) {
    if (!allocation.freed && allocation.column == address && allocation.columns == columns)
      return allocation;
  }
  fault("tmem", "CTA rank ", cta.rank, " has no allocation of ", columns, " columns at ",
        Hex{address});
}

Handler deallocate(Decoder& d) {
  d.type();
  return whole_warp([op = d.operands, group = d.cta_group()](Warp& warp, Lanes lanes) {
    Cta& cta = *warp.cta;
    Thread& thread = warp.first(lanes);
    const u32 address = uniform_value(warp, lanes, op[0]),
              columns = uniform_value(warp, lanes, op[1]);
    find_allocation(cta, address, columns);
    with_peer(warp, lanes, group, [=, &cta, &thread] {
      Allocation& allocation = find_allocation(cta, address, columns);
      check_free(thread, cta, allocation);
      if (group == 2) check_free(thread, cta.sibling(cta.rank ^ 1), allocation);
      allocation.freed = cta.cluster->site;
      cta.tmem_freed.wake();
    });
  });
}

struct Cell {
  u32 lane, column;
};

// The shapes of tcgen05.ld and st: which cell thread t's register j holds.
struct Shape {
  std::string_view name;
  u32 lanes, registers, columns;  // For each repeat.
  Cell (*cell)(u32 t, u32 j);
};
constexpr Shape kShapes[] = {
    {"32x32b", 32, 1, 1, [](u32 t, u32 j) { return Cell{t, j}; }},
    {"16x32bx2", 16, 1, 1, [](u32 t, u32 j) { return Cell{t % 16, j}; }},
    {"16x64b", 16, 1, 2, [](u32 t, u32 j) { return Cell{t / 4 + t % 2 * 8, 2 * j + t / 2 % 2}; }},
    {"16x128b", 16, 2, 4, [](u32 t, u32 j) { return Cell{t / 4 + j % 2 * 8, j / 2 * 4 + t % 4}; }},
    {"16x256b", 16, 4, 8,
     [](u32 t, u32 j) { return Cell{t / 4 + j / 2 % 2 * 8, j / 4 * 8 + t % 4 * 2 + j % 2}; }},
};

// The manual has the address name the warp's own quarter of the lanes. Hardware takes that quarter
// whatever the address says, which DeepGEMM's sm100 kernels rely on.
u32 first_lane(const Warp& warp, u32 address, u32 lanes) {
  const u32 named = address >> 16, own = warp.index % 4 * kWarpSize;
  check_alignment(named, lanes, "the first lane");
  if (named - own >= kWarpSize) {
    warp.cta->cluster->depart("tmem-lane", "this warp reaches lanes ", own, " to ", own + 31,
                              ", but asks for ", lanes, " from ", named);
  }
  return own + named % kWarpSize;
}

// The values move at once, since a register cannot be used before it is filled. The access stays
// in flight until its wait.
Handler transfer_registers(Decoder& d, bool stores) {
  const Shape* shape = std::find_if(std::begin(kShapes), std::end(kShapes),
                                    [&](const Shape& s) { return d.take(s.name); });
  if (shape == std::end(kShapes)) d.refuse();
  const u32 repeats = 1 << d.choose({"x1", "x2", "x4", "x8", "x16", "x32", "x64", "x128"}, 0);
  const u32 halves = d.take(stores ? "unpack::16b" : "pack::16b") ? 2 : 1;
  d.type();
  const Operand *address = d.operands + !stores, *values = d.operands + (stores ? d.count - 1 : 0);
  const Operand* split = shape->name == "16x32bx2" ? address + 1 : nullptr;
  return whole_warp([=](Warp& warp, Lanes lanes) {
    Cta& cta = *warp.cta;
    const u32 start = uniform_value(warp, lanes, *address), second = split ? split->constant : 0;
    const Cells cells{first_lane(warp, start, shape->lanes), shape->lanes, u16(start),
                      shape->columns * repeats * halves};
    const Event& event = warp.first(lanes).new_event(Event::kTensorTransfer,
                                                     stores ? warp.tmem_stores : warp.tmem_loads);
    touch_tmem(cta, cells, event, stores);
    if (split)
      touch_tmem(cta, {cells.lane, cells.lanes, cells.column + second, cells.columns}, event,
                 stores);
    warp.for_each(lanes, [&](Thread& t) {
      for (u32 j = 0; j < shape->registers * repeats; ++j) {
        const Cell at = shape->cell(t.lane, j);
        u32* cell = &cta.tmem[(cells.lane + at.lane) * kTmemColumns + cells.column +
                              at.column * halves + t.lane / 16 * second];
        const Operand& value = part(*values, j);
        if (!stores) {
          t.set(value, halves == 2 ? u16(cell[0]) | cell[1] << 16 : cell[0]);
        } else if (halves == 2) {
          cell[0] = u16(t.get(value)), cell[1] = u16(t.get(value) >> 16);
        } else {
          cell[0] = t.get(value);
        }
      }
    });
  });
}

}  // namespace

Handler decode_tcgen05(Decoder& d) {
  if (!d.is("tcgen05")) return {};
  d.take("sync"), d.take("aligned");
  if (d.take("mma")) return decode_mma(d);
  if (d.take("cp")) return decode_tensor_copy(d);
  if (d.take("commit")) return decode_commit(d);
  if (d.take("alloc")) return allocate(d);
  if (d.take("dealloc")) return deallocate(d);
  if (d.take("relinquish_alloc_permit")) {
    d.cta_group();
    return whole_warp([](Warp& warp, Lanes) { warp.cta->relinquished = true; });
  }
  if (const int way = d.choose({"ld", "st"}); way >= 0) return transfer_registers(d, way);
  if (const int way = d.choose({"wait::ld", "wait::st"}); way >= 0) {
    return whole_warp([way](Warp& warp, Lanes lanes) {
      const Queue& queue = way ? warp.tmem_stores : warp.tmem_loads;
      warp.for_each(lanes, [&](Thread& t) { t.view.witness(queue.agent, queue.issued); });
    });
  }
  if (d.take("fence::before_thread_sync")) {
    return each_thread([](Thread& t) { t.view.promote(View::kExecuted, View::kPublished); });
  }
  if (d.take("fence::after_thread_sync")) return each_thread([](Thread& t) { t.fenced = t.view; });
  d.refuse();
}

}  // namespace emu
