// Stands in for the functions by which an extension asks torch about the GPU and its queue.
#include <c10/cuda/CUDAStream.h>

#pragma GCC visibility push(default)

namespace c10::cuda {

DeviceIndex device_count() noexcept { return 1; }
DeviceIndex current_device() { return 0; }
void device_synchronize() {}
cudaError_t GetDevice(DeviceIndex* device) { return *device = 0, cudaSuccess; }
cudaError_t SetDevice(DeviceIndex device, bool) { return cudaSetDevice(device); }
cudaError_t MaybeSetDevice(DeviceIndex device) { return cudaSetDevice(device); }
DeviceIndex ExchangeDevice(DeviceIndex) { return 0; }
DeviceIndex MaybeExchangeDevice(DeviceIndex) { return 0; }

CUDAStream getDefaultCUDAStream(DeviceIndex) {
  return CUDAStream(Stream(Stream::DEFAULT, Device(kCUDA, 0)));
}
CUDAStream getCurrentCUDAStream(DeviceIndex) { return getDefaultCUDAStream(); }
cudaStream_t CUDAStream::stream() const { return nullptr; }

// C10_CUDA_CHECK, in each form that a release of torch gives it.
class CUDAErrorLogCapture;
static void check(int32_t status) { TORCH_CHECK(!status, cudaGetErrorString(cudaError_t(status))); }
void c10_cuda_check_implementation(int32_t status, const char*, const char*, int, bool) {
  check(status);
}
void c10_cuda_check_implementation(int32_t status, const char*, const char*, uint32_t, bool) {
  check(status);
}
void c10_cuda_check_implementation(int32_t status, const char*, const char*, uint32_t, bool,
                                   CUDAErrorLogCapture*) {
  check(status);
}

}  // namespace c10::cuda

namespace at::cuda {

cudaDeviceProp* getDeviceProperties(c10::DeviceIndex device) {
  static cudaDeviceProp properties;
  cudaGetDeviceProperties(&properties, device);
  return &properties;
}
cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(0); }
int warp_size() { return getCurrentDeviceProperties()->warpSize; }

}  // namespace at::cuda

#pragma GCC visibility pop
