// A launch as the host describes it, and what comes of running it.
#pragma once

#include <algorithm>
#include <map>
#include <optional>

#include "machine/gpu.h"
#include "ptx/program.h"

namespace emu {

inline constexpr u64 kSectorBytes = 32, kLineBytes = 128;

// The only global memory that a kernel may touch.
struct Buffer {
  std::string name;
  u64 address, bytes;
  bool writable;
  bool is_tensor;  // The caller's, so an earlier kernel may have been using it.
};

// For each buffer, by its address, the least range that holds all that was written to it.
struct Writes {
  std::map<u64, std::pair<u64, u64>> ranges;

  void add(u64 buffer, u64 begin, u64 end) {
    auto& range = ranges.try_emplace(buffer, begin, end).first->second;
    range = {std::min(range.first, begin), std::max(range.second, end)};
  }
  bool touch(u64 buffer, u64 begin, u64 end) const {
    const auto at = ranges.find(buffer);
    return at != ranges.end() && begin < at->second.second && at->second.first < end;
  }
};

// What a dependent launch must know of the launch before it.
struct Handover {
  bool waited = false;          // Some thread executed griddepcontrol.wait.
  bool released_early = false;  // Some thread let the dependents start before it had waited.
  Writes writes;

  // If so, whatever it did not write itself is final by the time that a dependent starts.
  bool follows_all_earlier_work() const { return waited && !released_early; }

  void add(const Handover& part) {
    waited |= part.waited, released_early |= part.released_early;
    for (const auto& [buffer, range] : part.writes.ranges)
      writes.add(buffer, range.first, range.second);
  }
};

struct Options {
  Gpu gpu = gpu_of(100);
  u32 host_threads = 1;
  std::optional<u64> seed;    // Absent: asynchronous work completes as late as it can.
  std::vector<u64> clusters;  // Those to run. Empty: all.
  bool is_crowded = false;    // Other work leaves room for only one cluster at a time.
};

// As many as fit, and no more than the launch bounds promise registers for.
inline u64 ctas_per_sm(const Gpu& gpu, const Program& program, u64 threads, u64 dynamic_bytes) {
  return std::min(
      {program.kernel.min_ctas_per_sm, gpu.threads_per_sm / std::max<u64>(threads, 1),
       (gpu.shared_bytes + kSharedBase) / (program.dynamic_shared_base + dynamic_bytes)});
}

struct Launch {
  const Program& program;
  const Options& options;
  std::vector<Buffer> buffers;
  Dim3 grid, block, cluster;
  u32 dynamic_shared_bytes;
  bool may_overlap_earlier_grid;  // Programmatic dependent launch.
  bool names_cluster;             // Even one of a single CTA.
  Handover earlier_grid;

  // Which line of its buffer holds `address`, if the buffer starts a line, as it would on a GPU.
  u64 line_of(u64 address) const {
    for (const Buffer& buffer : buffers) {
      if (address - buffer.address < buffer.bytes)
        return (address - buffer.address % kLineBytes) / kLineBytes;
    }
    return address / kLineBytes;
  }

  u64 clusters() const { return grid.volume() / cluster.volume(); }
  Dim3 first_cta(u64 index) const {
    const Dim3 at = Dim3{grid.x / cluster.x, grid.y / cluster.y, grid.z / cluster.z}.point(index);
    return {at.x * cluster.x, at.y * cluster.y, at.z * cluster.z};
  }
  u64 clusters_per_wave() const { return std::max<u64>(1, options.gpu.sms / cluster.volume()); }
  u64 concurrent_clusters() const {
    return clusters_per_wave() *
           ctas_per_sm(options.gpu, program, block.volume(), dynamic_shared_bytes);
  }
};

// The work of one CTA.
struct Counts {
  u64 sm = 0;
  u64 smem_fill_bytes = 0;
  u64 mmas = 0;
  double mma_cycles = 0;
  u64 mma_smem_bytes = 0;
  u64 sfu_ops = 0;
  u64 tail_sfu_ops = 0;
  u64 tail_store_requests = 0;
  u64 store_bytes = 0;
  u64 store_sectors = 0;
  u64 instructions_before_first_load = 0;
};

struct Outcome {
  std::optional<Fault> fault;
  // Breaches of the manual that kernels are known to survive on hardware: the first of each kind.
  std::map<std::string, std::string, std::less<>> departures;
  std::vector<Counts> ctas;
  Handover handover;  // Of the latest launch.
};

void run_grid(const Launch& launch, Outcome& outcome);

}  // namespace emu
