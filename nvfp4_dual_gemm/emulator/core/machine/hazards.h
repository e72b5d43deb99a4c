// Every access to memory goes through here, and is held to the ordering rules.
#pragma once

#include "machine/machine.h"

namespace emu {

enum class Space { kGeneric, kGlobal, kShared, kCluster, kLocal };

// A place in the shared memory of a CTA.
struct Place {
  Cta* cta;
  u32 offset;

  Place operator+(u32 bytes) const { return {cta, offset + bytes}; }
  u8* data() const { return &cta->shared[offset]; }
};

// `space` is kGeneric, kShared for the thread's own CTA, or kCluster for any.
Place locate(Thread& thread, Space space, u64 address);
void check_alignment(u64 address, u64 alignment, const char* what);

u8* touch_global(Thread& thread, u64 address, u64 bytes, bool writes);
u8* touch_shared(Place place, u32 bytes, const Event& event, bool writes);
// As touch_shared, for a thread's store of `data`: threads may race to store the same value.
u8* store_shared(Place place, const u8* data, u32 bytes, Event& event);
// Registers an asynchronous or remote access, which `cta` must be alive for.
void visit(Cta& cta, const Event& event);

// A rectangle of tensor memory.
struct Cells {
  u32 lane, lanes, column, columns;
};
void touch_tmem(Cta& cta, Cells cells, const Event& event, bool writes);
// All that touched `allocation` must be over, as far as `thread` can tell.
void check_free(Thread& thread, Cta& cta, const Allocation& allocation);

// The only word that may have been read before it was written is the one at `zero_offset`, which an
// allocation now sets to zero, as it was found.
void settle_early_reads(Cta& cta, u32 zero_offset);

void check_exit(Cta& cta);

}  // namespace emu
