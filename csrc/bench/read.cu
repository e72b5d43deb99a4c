// `bench`'s column `read`: a launch that reads every byte of the operands once, in the order that
// memory likes best, and computes nothing. No kernel that waits on memory can do much better.
#include <algorithm>
#include <cstdint>

namespace {

constexpr int kThreads = 512;
constexpr int kOperands = 3;
constexpr int kCodeLoads = 4;  // Of each operand in a step, to one load of its scales.

struct Span {
  const uint4* data;
  int64_t vectors;
};

struct Operands {
  Span codes[kOperands], scales[kOperands];
};

__device__ uint4 load_once(Span span, int64_t index) {
  uint4 v{};
  if (index < span.vectors) {
    asm("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
        : "l"(span.data + index));
  }
  return v;
}

__global__ void __launch_bounds__(kThreads, 1)
    read_kernel(const Operands operands, int steps, bool report, uint32_t* total) {
  const int64_t threads = gridDim.x * kThreads, thread = blockIdx.x * kThreads + threadIdx.x;
  uint32_t sum = 0;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    uint4 loaded[kCodeLoads + 1][kOperands];  // All are in flight before any is used.
    for (int i = 0; i < kCodeLoads; ++i) {
      for (int j = 0; j < kOperands; ++j) {
        loaded[i][j] = load_once(operands.codes[j], (step * kCodeLoads + i) * threads + thread);
      }
    }
    for (int j = 0; j < kOperands; ++j) {
      loaded[kCodeLoads][j] = load_once(operands.scales[j], step * threads + thread);
    }
    for (const auto& row : loaded) {
      for (const uint4& v : row) sum += v.x + v.y + v.z + v.w;
    }
  }
  // The second test all but never holds. It keeps the compiler from skipping the loads.
  if (report || sum == 0x9E3779B9) atomicAdd(total, sum);
}

}  // namespace

// Six `pairs` of an address and a count of 16-byte vectors give the codes, then the scales.
// With `report`, the sum of all their 32-bit words is added to `*total`.
extern "C" __attribute__((visibility("default"))) cudaError_t read_operands(const void* pairs,
                                                                            int sms, bool report,
                                                                            uint32_t* total) {
  const Operands& operands = *static_cast<const Operands*>(pairs);
  const int64_t threads = sms * kThreads;
  int64_t steps = 0;
  for (int j = 0; j < kOperands; ++j) {
    steps = std::max(steps, (operands.codes[j].vectors - 1) / (kCodeLoads * threads) + 1);
    steps = std::max(steps, (operands.scales[j].vectors - 1) / threads + 1);
  }
  read_kernel<<<sms, kThreads>>>(operands, steps, report, total);
  return cudaGetLastError();
}
