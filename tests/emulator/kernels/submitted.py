"""A small submission, written as contestants write theirs. Tests edit it, and set BINDING."""

import os

import torch
from torch.utils.cpp_extension import load_inline

from task import input_t, output_t

KERNEL = r"""
#include <cuda_fp16.h>
#include <cuda_fp4.h>
#include <cuda_fp8.h>
#include <cstdint>

__device__ float value(const uint8_t* codes, const __nv_fp8_e4m3* scales, int at) {
  __nv_fp4_e2m1 code;
  code.__x = codes[at / 2] >> at % 2 * 4 & 15;
  return float(code) * float(scales[at / 16]);
}

// A CTA for each output. Its two warps meet in shared memory.
__global__ void multiply(const uint8_t* a, const __nv_fp8_e4m3* sfa, const uint8_t* b,
                         const __nv_fp8_e4m3* sfb, float* sums, int k) {
  __shared__ float parts[64];
  float sum = 0;
  for (int at = threadIdx.x; at < k; at += 64) {
    sum += value(a, sfa, blockIdx.x * k + at) * value(b, sfb, blockIdx.y * k + at);
  }
  parts[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int i = 1; i < 64; ++i) sum += parts[i];
  sums[blockIdx.x * gridDim.y + blockIdx.y] = sum;
}

void launch(uint64_t a, uint64_t sfa, uint64_t b, uint64_t sfb, uint64_t sums, int m, int n,
            int k) {
  multiply<<<dim3(m, n), 64>>>((uint8_t*)a, (__nv_fp8_e4m3*)sfa, (uint8_t*)b, (__nv_fp8_e4m3*)sfb,
                               (float*)sums, k);
}
"""

WITH_POINTERS = r"""
#include <pybind11/pybind11.h>
void launch(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, int, int, int);
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("launch", &launch); }
"""

WITH_TENSORS = r"""
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
void launch(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, int, int, int);

torch::Tensor product(torch::Tensor a, torch::Tensor sfa, torch::Tensor b, torch::Tensor sfb) {
  TORCH_CHECK(a.is_cuda() && a.get_device() == 0);
  TORCH_CHECK(at::cuda::getCurrentDeviceProperties()->major == 10);
  const c10::cuda::CUDAGuard guard(a.device());
  TORCH_CHECK(at::cuda::getCurrentCUDAStream().stream() == nullptr);
  auto sums = torch::zeros({a.size(0), b.size(0), 1}, a.options().dtype(torch::kFloat));
  const auto at = [](const torch::Tensor& t) { return reinterpret_cast<uint64_t>(t.data_ptr()); };
  launch(at(a), at(sfa), at(b), at(sfb), at(sums), a.size(0), b.size(0), 2 * a.size(1));
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return sums;
}
"""

assert torch.cuda.is_available() and torch.cuda.get_device_capability() == (10, 0)
assert "B200" in torch.cuda.get_device_name(0)
ONE = torch.tensor([1.0], device="cuda")
print("built beside", ONE)

if os.environ.get("BINDING") == "tensors":
    product = load_inline("tensors", WITH_TENSORS, KERNEL, functions=["product"]).product
else:
    module = load_inline("pointers", WITH_POINTERS, KERNEL, no_implicit_headers=True, verbose=True)

    def product(a, sfa, b, sfb):
        sums = torch.empty(len(a), len(b), 1, device=a.device)
        pointers = (tensor.data_ptr() for tensor in (a, sfa, b, sfb, sums))
        module.launch(*pointers, len(a), len(b), 2 * a.shape[1])
        return sums


def custom_kernel(data: input_t) -> output_t:
    a, b1, b2, sfa, sfb1, sfb2, *_, c = data
    assert all(tensor.is_cuda for tensor in data)
    gate, up = product(a, sfa, b1, sfb1), product(a, sfa, b2, sfb2)
    torch.cuda.synchronize()
    return c.copy_(torch.nn.functional.silu(gate) * up * ONE)
