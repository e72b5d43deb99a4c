// The emulated device, as the host sees it. Each library built for the emulator has its own.
#pragma once

#include <cuda_runtime_api.h>

#include <csetjmp>
#include <memory>

#include "machine/launch.h"

namespace emu {

constexpr int kDefaultSharedBytes = 48 << 10;

struct Kernel {
  Module* module;
  std::string name;
  int dynamic_shared_limit = -1;  // Until the host sets one.
  bool allows_large_clusters = false;
};

// One call of the host code.
struct Session {
  Options options;
  std::vector<Buffer> tensors;
  Outcome outcome;
  std::vector<std::string> launches, tensor_maps;  // As JSON.
  cudaError_t last_error = cudaSuccess;
  std::jmp_buf* escape = nullptr;  // Where the host code goes in place of ending the process.
};

struct Device {
  std::deque<Module> modules;
  std::map<const void*, Kernel> kernels;                           // By their host stubs.
  std::map<const void*, std::pair<Module*, std::string>> symbols;  // By their host shadows.
  std::vector<Buffer> allocations;
  std::optional<Fault> load_fault;  // If the PTX could not be read.
  Session session;

  void* allocate(std::string name, u64 bytes, u64 alignment = 256);
  void release(void* data);
  Kernel& kernel(const void* stub);
  void* symbol(const void* shadow);
};

Device& device();

Launch describe_launch(const cudaLaunchConfig_t& config, const Program& program);
void launch(const cudaLaunchConfig_t& config, const void* stub, void** arguments);

// Runs the body of a CUDA call. Its fault is kept, for many programs ignore the status.
cudaError_t guarded(const std::function<void()>& body);

std::string json_string(std::string_view words);
std::string json_hex(const void* data, size_t bytes);

template <class Number>
std::string json_list(const Number* first, int count) {
  std::string list;
  for (int i = 0; i < count; ++i) list += text(i ? ", " : "", first[i]);
  return "[" + list + "]";
}

}  // namespace emu
