// Small tasks for an entry that takes arguments of every kind.
#include "helpers.cuh"

__global__ void describe(int* c, int major, int sms, int shared_bytes) {
#ifdef __CUDA_ARCH__
  c[0] = NVFP4_ARCH, c[1] = __CUDA_ARCH__, c[2] = major, c[3] = sms, c[4] = shared_bytes;
#endif
}

// Each CTA waits for the next one's sum, and two fit an SM.
__global__ void __launch_bounds__(32, 2) relay(float* sums, u32* flags, float step) {
  const u32 next = blockIdx.x + 1;
  for (u32 ready = next == gridDim.x; !ready; __nanosleep(20)) {
    PTX("ld.acquire.gpu.u32 %0, [%1];" : "=r"(ready) : "l"(flags + next));
  }
  sums[blockIdx.x] = step + (next < gridDim.x ? sums[next] : 0);
  PTX("st.release.gpu.u32 [%0], 1;" ::"l"(flags + blockIdx.x));
}

__global__ void twice(const float* sums, float* c) { c[threadIdx.x] = 2 * sums[threadIdx.x]; }

__global__ void large(int* c) {
#if __CUDA_ARCH__ >= 900
  __shared__ volatile int words[25000];
  words[24999 - threadIdx.x] = 7;
  *c = words[24999];
#endif
}

void emulator_entry(const emu::Arguments& in) {
  const std::string task = in.text("task");
  if (task == "describe") {
    cudaDeviceProp gpu;
    cudaGetDeviceProperties(&gpu, 0);
    describe<<<1, 1>>>(in.pointer<int>("c"), gpu.major, gpu.multiProcessorCount,
                       gpu.sharedMemPerBlockOptin);
  } else if (task == "relay") {
    const int ctas = in.integer("ctas");
    float* sums;
    cudaMalloc(&sums, ctas * sizeof(float));
    relay<<<ctas, 1>>>(sums, in.pointer<u32>("flags"), in.real("step"));
    twice<<<1, ctas>>>(sums, in.pointer<float>("c"));
    cudaFree(sums);
  } else {
    large<<<1, 1>>>(in.pointer<int>("c"));
  }
}
