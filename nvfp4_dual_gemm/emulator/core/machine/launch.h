// A launch as the host describes it, and what comes of running it.
#pragma once

#include <algorithm>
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
};

void run_grid(const Launch& launch, Outcome& outcome);

}  // namespace emu
