// Reading before griddepcontrol.wait.
//
// If the launch before lets its dependents start only after its own wait, then all earlier work has
// finished when they do. They may read at once whatever that launch does not write.
#pragma once

namespace nvfp4::experts {

// The whole CTA calls this first. The fence empties the SM's L1 of older values, as a wait would.
__device__ inline void begin_early_reads() {
  if (threadIdx.x == 0) __threadfence();
  __syncthreads();
}

}  // namespace nvfp4::experts
