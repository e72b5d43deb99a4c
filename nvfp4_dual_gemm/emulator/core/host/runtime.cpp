// Stands in for the CUDA runtime. Work is done by the time a call returns, so there is nothing to
// synchronise. A call that is missing here fails the link, by name.
#include <algorithm>
#include <cstring>

#include "host/device.h"

using namespace emu;

namespace {

cudaLaunchConfig_t pushed_config;  // By <<< >>>.

// The PTX in a fat binary, which was built uncompressed. Of several, the one for a B200.
std::string embedded_ptx(const void* wrapper) {
  struct Header {
    u32 magic;
    u16 version, header_bytes;
    u64 payload_bytes;
  };
  struct Wrapper {
    i32 magic, version;
    const Header* header;
  };
  struct Entry {
    enum : u16 { kPtx = 1 } kind;
    u32 header_bytes;
    u64 payload_bytes;
  };
  const Header* header = static_cast<const Wrapper*>(wrapper)->header;
  const char* at = reinterpret_cast<const char*>(header) + header->header_bytes;
  std::string_view chosen;
  for (const char* end = at + header->payload_bytes; at < end;) {
    const Entry& entry = *reinterpret_cast<const Entry*>(at);
    const std::string_view payload(at + entry.header_bytes, entry.payload_bytes);
    at += entry.header_bytes + entry.payload_bytes;
    if (entry.kind != Entry::kPtx) continue;
    const auto is_for = [&](const char* target) { return payload.find(target) != payload.npos; };
    if (chosen.empty() || is_for(".target sm_100a") || is_for(".target sm_120f")) chosen = payload;
  }
  const size_t start = chosen.find(".version");
  if (start == chosen.npos)
    fault("host", "a library holds no PTX: it was not built for the emulator");
  return std::string(chosen.substr(start, chosen.find('\0', start) - start));
}

void* checked_memory(const void* pointer, size_t bytes) {
  const u64 address = reinterpret_cast<u64>(pointer);
  for (const auto* buffers : {&device().session.tensors, &device().allocations}) {
    for (const Buffer& buffer : *buffers) {
      if (address >= buffer.address && address + bytes <= buffer.address + buffer.bytes) {
        return const_cast<void*>(pointer);
      }
    }
  }
  fault("out-of-bounds", "the host names ", bytes, " bytes at ", Hex{address},
        ", outside device memory");
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// What nvcc's host stubs call.
void** __cudaRegisterFatBinary(void* wrapper) {
  Module* module = nullptr;
  try {
    module = &device().modules.emplace_back(embedded_ptx(wrapper));
  } catch (const Fault& fault) {
    device().load_fault = device().session.outcome.fault = fault;
  }
  return reinterpret_cast<void**>(module);
}
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
char __cudaInitModule(void**) { return 1; }
void __cudaRegisterVar(void** module, char* shadow, char*, const char* name, int, size_t, int,
                       int) {
  device().symbols[shadow] = {reinterpret_cast<Module*>(module), name};
}
void __cudaRegisterFunction(void** module, const char* stub, char*, const char* name, int, uint3*,
                            uint3*, dim3*, dim3*, int*) {
  device().kernels[stub] = {reinterpret_cast<Module*>(module), name};
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, CUstream_st*) {
  pushed_config = {grid, block, shared_bytes};
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void*) {
  *grid = pushed_config.gridDim, *block = pushed_config.blockDim;
  *shared_bytes = pushed_config.dynamicSmemBytes;
  return cudaSuccess;
}
cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
  return *kernel = stub, cudaSuccess;
}
cudaError_t __cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t) {
  return cudaLaunchKernel(stub, grid, block, arguments, shared_bytes, nullptr);
}

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t) {
  return guarded([&] { launch({grid, block, shared_bytes}, stub, arguments); });
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub,
                                void** arguments) {
  return guarded([&] { launch(*config, stub, arguments); });
}

cudaError_t cudaFuncSetAttribute(const void* stub, cudaFuncAttribute attribute, int value) {
  return guarded([&] {
    Kernel& kernel = device().kernel(stub);
    if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize) {
      const int most = device().session.options.gpu.shared_bytes;
      if (value < 0 || value > most) {
        fault("launch", "dynamic shared memory must be at most ", most, " bytes, but is ", value);
      }
      kernel.dynamic_shared_limit = value;
    } else if (attribute == cudaFuncAttributeNonPortableClusterSizeAllowed) {
      kernel.allows_large_clusters = value;
    } else if (attribute != cudaFuncAttributePreferredSharedMemoryCarveout) {
      fault("unsupported", "the function attribute ", attribute, " is unknown");
    }
  });
}

cudaError_t cudaFuncSetCacheConfig(const void*, cudaFuncCache) { return cudaSuccess; }

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return guarded([&] { *pointer = device().allocate("an allocation", bytes); });
}
cudaError_t cudaFree(void* pointer) {
  return guarded([&] { device().release(pointer); });
}
cudaError_t cudaMemset(void* pointer, int value, size_t bytes) {
  return guarded([&] { std::memset(checked_memory(pointer, bytes), value, bytes); });
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return guarded([&] {
    if (kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice)
      checked_memory(to, bytes);
    if (kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice)
      checked_memory(from, bytes);
    std::memmove(to, from, bytes);
  });
}
cudaError_t cudaGetSymbolAddress(void** pointer, const void* shadow) {
  return guarded([&] { *pointer = device().symbol(shadow); });
}
cudaError_t cudaMemcpyToSymbol(const void* shadow, const void* from, size_t bytes, size_t offset,
                               cudaMemcpyKind) {
  return guarded([&] {
    std::memmove(checked_memory(static_cast<u8*>(device().symbol(shadow)) + offset, bytes), from,
                 bytes);
  });
}
cudaError_t cudaMallocAsync(void** pointer, size_t bytes, cudaStream_t) {
  return cudaMalloc(pointer, bytes);
}
cudaError_t cudaFreeAsync(void* pointer, cudaStream_t) { return cudaFree(pointer); }
cudaError_t cudaMemsetAsync(void* pointer, int value, size_t bytes, cudaStream_t) {
  return cudaMemset(pointer, value, bytes);
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t) {
  return cudaMemcpy(to, from, bytes, kind);
}

cudaError_t cudaPeekAtLastError() { return device().session.last_error; }
cudaError_t cudaGetLastError() { return cudaPeekAtLastError(); }
cudaError_t cudaDeviceSynchronize() { return cudaPeekAtLastError(); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaPeekAtLastError(); }
const char* cudaGetErrorString(cudaError_t status) {
  return status ? "refused by the emulator" : "no error";
}
const char* cudaGetErrorName(cudaError_t status) { return cudaGetErrorString(status); }

}  // extern "C"
#pragma GCC visibility pop
