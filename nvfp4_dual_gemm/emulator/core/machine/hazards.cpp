#include "machine/hazards.h"

#include <cstring>
#include <utility>

namespace emu {
namespace {

const char* verb(bool writes) { return writes ? "write" : "read"; }

void order_shared(Place at, const Event* earlier, bool wrote, const Event& event, bool writes) {
  Thread& thread = *event.site.thread;
  const auto what = [&] {
    return text("a ", verb(writes), " of shared memory at ", Hex{at.offset}, " in CTA rank ",
                at.cta->rank);
  };
  if (!earlier) fault("uninitialised", what(), ", which nothing has written");
  if (earlier->unit == Event::kMbarrierInit) {
    fault("mbarrier", what(), ", which holds the mbarrier made by ", earlier->site);
  }
  if (earlier->unit == Event::kStrong && event.unit == Event::kStrong) return;
  if (earlier->unit == Event::kAlloc && !writes) {
    for (Allocation& allocation : at.cta->allocations) {
      if (allocation.event != earlier) continue;
      allocation.result_was_read = true;
      if (allocation.column == 0 && !thread.view.knows(*earlier, View::kVisible)) {
        return thread.cluster().depart("unsynchronised-alloc", what(), " has no barrier after ",
                                       earlier->site);
      }
    }
  }

  wrote |= earlier->repeats;
  if (!writes && !thread.view.knows(*earlier, View::kVisible)) {
    if (const Event* repeat = at.cta->shared_shadow.visible_repeat(at.offset, thread.view)) {
      earlier = repeat;
    }
  }

  // What the async proxy has finished writing, it can read. Anything else must be acquired.
  const bool needs_data = wrote && (!earlier->is_async() || (!event.is_async() && !writes));
  const bool executed = thread.view.knows(*earlier);
  if (!executed || (needs_data && !thread.view.knows(*earlier, View::kVisible))) {
    const bool in_lockstep =
        earlier->site.thread->warp == thread.warp && earlier->agent == earlier->site.thread->agent;
    if (!in_lockstep) {
      fault("race", what(),
            executed ? " has no release and acquire after the " : " is not ordered after the ",
            verb(wrote), "\n    of ", earlier->site);
    }
    if (!thread.cluster().outcome.departures.count("lane-race")) {
      thread.cluster().depart("lane-race", what(), " has no warp barrier after the ", verb(wrote),
                              "\n    of ", earlier->site);
    }
  } else if (wrote && !earlier->is_async() && event.is_async() &&
             !thread.view.knows(*earlier, View::kProxied)) {
    thread.cluster().depart("proxy-fence", what(), " has no fence.proxy.async after the write",
                            "\n    of ", earlier->site);
  }
}

// Results pass between threads, and from an MMA to anything else, only through both fences.
void check_tensor_fences(Thread& thread, const Event& earlier) {
  if (thread.fenced.knows(earlier, View::kPublished)) return;
  const bool published = thread.view.knows(earlier, View::kPublished);
  thread.cluster().depart("tcgen05-fence", "tcgen05.fence::", published ? "after" : "before",
                          "_thread_sync is missing on the way\n    from ", earlier.site);
}

void order_tmem(Cta& cta, u32 cell, const Event* earlier, bool wrote, const Event& event,
                bool writes) {
  Thread& thread = *event.site.thread;
  const auto what = [&] {
    return text("a ", verb(writes), " of tensor memory at lane ", cell / kTmemColumns * kTmemBand,
                ", column ", cell % kTmemColumns, " in CTA rank ", cta.rank);
  };
  if (!earlier) fault("uninitialised", what(), ", which nothing has written");
  const bool same_warp = earlier->site.thread->warp == thread.warp;
  const bool transfers = event.unit == Event::kTensorTransfer;
  if (same_warp && earlier->unit == Event::kTensorTransfer) {
    if (transfers || thread.view.knows(*earlier)) return;
  } else if (earlier->agent == event.agent) {
    if (thread.view.knows(*earlier)) return;
    // The pipelined pairs of PTX ISA 9.7.16.6.2.
    if (wrote && event.unit == Event::kMma) {
      if (earlier->unit == Event::kTensorCopy || earlier->accumulator == event.accumulator) return;
    }
    if (event.unit == Event::kTensorCopy && !wrote) {
      return thread.cluster().depart("scale-reuse",
                                     "a copy overwrites columns that may still be read",
                                     "\n    in ", earlier->site);
    }
    if (event.unit == Event::kTensorCopy && earlier->unit == Event::kTensorCopy) {
      return thread.cluster().depart("copy-order",
                                     "a copy overwrites columns that may still be written",
                                     "\n    in ", earlier->site);
    }
  } else if (thread.view.knows(*earlier)) {
    return check_tensor_fences(thread, *earlier);
  }
  fault("race", what(), " is not ordered after the ", verb(wrote), "\n    of ", earlier->site);
}

void check_allocated(Thread& thread, Cta& cta, Cells cells) {
  Cluster& cluster = *cta.cluster;
  for (u32 column = cells.column; column < cells.column + cells.columns;) {
    const auto found =
        std::find_if(cta.allocations.rbegin(), cta.allocations.rend(),
                     [&](const Allocation& a) { return column - a.column < a.columns; });
    if (found == cta.allocations.rend()) {
      fault("tmem", "column ", column, " of CTA rank ", cta.rank, " is not allocated");
    }
    if (found->freed) {
      cluster.depart("early-dealloc", "tensor memory is used after its dealloc\n    in ",
                     *found->freed);
    }
    if (!thread.view.knows(*found->event)) {
      cluster.depart("unsynchronised-alloc", "tensor memory is used with no barrier after ",
                     found->event->site);
    }
    if (&cta == &thread.cta() && !found->result_was_read && found->columns < kTmemColumns) {
      cluster.depart("assumed-address", "tensor memory is used without reading the result of ",
                     found->event->site);
    }
    column = found->column + found->columns;
  }
}

}  // namespace

Place locate(Thread& thread, Space space, u64 address) {
  if (space == Space::kGeneric && address >> 32 != kSharedWindow >> 32) {
    if (address >> 32) fault("out-of-bounds", Hex{address}, " is not in shared memory");
    thread.cluster().depart("generic-address", "the shared offset ", Hex{address},
                            " is given where a generic address is due");
  }
  Cta& cta = thread.cta().sibling(u32(address) >> kRankShift);
  if (space == Space::kShared && &cta != &thread.cta()) {
    fault("out-of-bounds", "the shared::cta address ", Hex{u32(address)}, " is in another CTA");
  }
  return {&cta, u32(address & low_bits(kRankShift))};
}

void check_alignment(u64 address, u64 alignment, const char* what) {
  if (address % alignment == 0) return;
  fault("misaligned", what, " must be a multiple of ", alignment, ", but is ", Hex{address});
}

u8* touch_global(Thread& thread, u64 address, u64 bytes, bool writes) {
  Cluster& cluster = thread.cluster();
  const Buffer *found = nullptr, *nearest = nullptr;
  for (const Buffer& buffer : cluster.launch.buffers) {
    if (address < buffer.address) continue;
    if (!nearest || buffer.address > nearest->address) nearest = &buffer;
    const bool inside = bytes <= buffer.bytes && address - buffer.address <= buffer.bytes - bytes;
    if (inside && (!found || buffer.writable)) found = &buffer;
  }
  if (!found) {
    fault("out-of-bounds", "a ", verb(writes), " of ", bytes, " bytes of global memory at ",
          nearest ? text("byte ", address - nearest->address, " of ", nearest->name, ", which has ",
                         nearest->bytes)
                  : text(Hex{address}));
  }
  if (writes && !found->writable) fault("out-of-bounds", "a write to ", found->name, ", an input");
  if (cluster.launch.may_overlap_earlier_grid && found->is_tensor && !thread.has_waited()) {
    const Handover& earlier = cluster.launch.earlier_grid;
    if (writes || !earlier.follows_all_earlier_work() ||
        earlier.writes.touch(found->address, address, address + bytes)) {
      fault("race", "a ", verb(writes), " of ", found->name,
            " is not ordered after a griddepcontrol.wait");
    }
  }
  if (writes) cluster.outcome.handover.writes.add(found->address, address, address + bytes);
  return reinterpret_cast<u8*>(address);
}

u8* touch_shared(Place place, u32 bytes, const Event& event, bool writes) {
  Cta& cta = *place.cta;
  if (place.offset < kSharedBase || u64{place.offset} + bytes > cta.shared.size()) {
    fault("out-of-bounds", "a ", verb(writes), " of ", bytes, " bytes of shared memory at ",
          Hex{place.offset}, ", outside ", Hex{kSharedBase}, " to ", Hex{cta.shared.size()});
  }
  if (event.is_async() || &cta != &event.site.thread->cta()) visit(cta, event);
  if (!writes && bytes == 4 && cta.cluster->launch.program.cta_group && cta.allocations.empty() &&
      cta.shared_shadow.is_blank(place.offset, bytes)) {
    cta.early_reads.try_emplace(place.offset, event.site);
    return place.data();
  }
  cta.shared_shadow.access(place.offset, bytes, event, writes,
                           [&](u32 offset, const Event* earlier, bool wrote) {
                             order_shared({&cta, offset}, earlier, wrote, event, writes);
                           });
  return place.data();
}

u8* store_shared(Place place, const u8* data, u32 bytes, Event& event) {
  Thread& thread = *event.site.thread;
  Cta& cta = *place.cta;
  const bool changes_nothing = &cta == &thread.cta() &&
                               u64{place.offset} + bytes <= cta.shared.size() &&
                               !std::memcmp(place.data(), data, bytes);
  const Event* first =
      changes_nothing ? cta.shared_shadow.sole_write(place.offset, bytes) : nullptr;
  if (!first || first->agent != first->site.thread->agent || thread.view.knows(*first)) {
    return touch_shared(place, bytes, event, true);
  }
  if (first->unit != Event::kStrong || event.unit != Event::kStrong) {
    thread.cluster().depart("repeated-store", "shared memory at ", Hex{place.offset},
                            " gets the same value from two threads at once, here and\n    in ",
                            first->site);
  }
  event.repeats = true;
  cta.shared_shadow.repeat(place.offset, bytes, event,
                           [&](u32 offset, const Event* earlier, bool wrote) {
                             order_shared({&cta, offset}, earlier, wrote, event, true);
                           });
  return place.data();
}

void visit(Cta& cta, const Event& event) {
  if (!cta.visitors.empty() && cta.visitors.back() == &event) return;
  if (!cta.live_threads) fault("cta-lifetime", "CTA rank ", cta.rank, " has exited");
  if (!event.site.thread->view.time(cta.start_agent, View::kExecuted)) {
    cta.cluster->depart("early-peer", "CTA rank ", cta.rank, " may not have started");
  }
  cta.visitors.push_back(&event);
}

void touch_tmem(Cta& cta, Cells cells, const Event& event, bool writes) {
  check_allocated(*event.site.thread, cta, cells);
  for (u32 lane = cells.lane; lane < cells.lane + cells.lanes; lane += kTmemBand) {
    cta.tmem_shadow.access(lane / kTmemBand * kTmemColumns + cells.column, cells.columns, event,
                           writes, [&](u32 cell, const Event* earlier, bool wrote) {
                             order_tmem(cta, cell, earlier, wrote, event, writes);
                           });
  }
}

void check_free(Thread& thread, Cta& cta, const Allocation& allocation) {
  const auto check = [&](u32, const Event* earlier, bool) {
    if (!thread.view.knows(*earlier)) {
      thread.cluster().depart("early-dealloc", "dealloc frees tensor memory that may still be used",
                              "\n    in ", earlier->site);
    } else if (earlier->site.thread->warp != thread.warp) {
      check_tensor_fences(thread, *earlier);
    }
  };
  for (u32 band = 0; band < kTmemLanes / kTmemBand; ++band) {
    cta.tmem_shadow.review(band * kTmemColumns + allocation.column, allocation.columns, check);
  }
}

void settle_early_reads(Cta& cta, u32 zero_offset) {
  for (const auto& [offset, site] : std::exchange(cta.early_reads, {})) {
    const Site settler = std::exchange(cta.cluster->site, site);
    const std::string what =
        text("a read of shared memory at ", Hex{offset}, " in CTA rank ", cta.rank);
    if (offset != zero_offset) fault("uninitialised", what, ", which nothing has written");
    cta.cluster->depart("unsynchronised-alloc", what, " comes before ", settler);
    cta.cluster->site = settler;
  }
}

void check_exit(Cta& cta) {
  settle_early_reads(cta, 0);
  for (const Event* visitor : cta.visitors) {
    if (cta.at_exit.knows(*visitor)) continue;
    if (visitor->unit == Event::kBulkCopy && visitor->agent != kNoAgent &&
        visitor->agent == visitor->site.thread->bulk_stores.agent) {
      cta.cluster->depart("unawaited-store",
                          "the CTA exits while its shared memory may still be read\n    in ",
                          visitor->site);
      continue;
    }
    fault("cta-lifetime", "CTA rank ", cta.rank, " exits while it may still be the target\n    of ",
          visitor->site);
  }
  for (const Allocation& allocation : cta.allocations) {
    if (allocation.freed) continue;
    fault("tmem", "the CTA exits without freeing the columns\n    of ", allocation.event->site);
  }
}

}  // namespace emu
