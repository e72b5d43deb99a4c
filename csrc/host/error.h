// Host errors. All are exceptions, which a binding turns into RuntimeError: nothing here aborts.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>
#include <type_traits>

namespace nvfp4 {

template <class Part>
std::string to_text(const Part& part) {
  if constexpr (std::is_arithmetic_v<Part>) {
    return std::to_string(part);
  } else {
    return std::string(part);
  }
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw std::runtime_error((std::string("nvfp4_dual_gemm: ") + ... + to_text(parts)));
}

// The message is put together only on failure.
template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) fail(parts...);
}

inline void check_cuda(cudaError_t status, const char* call) {
  if (status != cudaSuccess) fail(call, " failed: ", cudaGetErrorString(status));
}

#define NVFP4_CHECK_CUDA(call) ::nvfp4::check_cuda(call, #call)

}  // namespace nvfp4
