// The GPUs that the emulator can stand in for, with the limits in the CUDA programming guide.
#pragma once

#include "fault.h"

namespace emu {

struct Gpu {
  const char* name;
  int arch;  // Ten times the compute capability.
  int sms;
  int shared_bytes;  // The most that one CTA may ask for.
  int threads_per_sm, l2_bytes;

  bool has_clusters() const { return arch >= 90; }  // And dependent launches.
};

inline constexpr Gpu kGpus[] = {
    {"NVIDIA A100", 80, 108, 163 << 10, 2048, 40 << 20},
    {"NVIDIA GeForce RTX 3090", 86, 82, 99 << 10, 1536, 6 << 20},
    {"NVIDIA GeForce RTX 4090", 89, 128, 99 << 10, 1536, 72 << 20},
    {"NVIDIA H200", 90, 132, 227 << 10, 2048, 60 << 20},
    {"NVIDIA B200", 100, 148, 227 << 10, 2048, 126 << 20},
    {"NVIDIA GeForce RTX 5090", 120, 170, 99 << 10, 1536, 96 << 20},
};

inline const Gpu& gpu_of(int arch) {
  for (const Gpu& gpu : kGpus) {
    if (gpu.arch == arch) return gpu;
  }
  fault("host", "no GPU has the architecture ", arch);
}

}  // namespace emu
