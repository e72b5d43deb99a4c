// The descriptors that tcgen05 instructions take (PTX ISA, tcgen05, "Matrix Descriptors").
// https://docs.nvidia.com/cuda/parallel-thread-execution/#tcgen05-matrix-descriptors
#pragma once

#include <cstdint>

namespace nvfp4::ptx {

// A K-major matrix in shared memory, in groups of 8 dense rows.
class MatrixDescriptor {
 public:
  // Rows of 128 bytes, as TMA's 128-byte swizzle leaves them at a multiple of 1024.
  __device__ static MatrixDescriptor swizzled_rows(uint32_t address) {
    return {address, /*group_bytes=*/1024, /*swizzle=*/2};
  }

  // Rows of 16 bytes with no swizzle, which is what a block of scales is.
  __device__ static MatrixDescriptor plain_rows(uint32_t address, uint32_t group_bytes = 128) {
    return {address, group_bytes, /*swizzle=*/0};
  }

  // The descriptor of what starts `bytes` further on. The swizzle acts on final addresses, so this
  // also steps along K inside a swizzled row.
  __device__ uint64_t at(uint32_t bytes) const {
    return uint64_t{layout_} << 32 | (start_ + bytes / kUnitBytes);
  }

 private:
  static constexpr uint32_t kUnitBytes = 16;
  // A shared address holds its CTA's rank above these bits. A pair reads the same offset in both.
  static constexpr uint32_t kOffsetMask = (1 << 18) - 1;
  static constexpr uint32_t kVersion = 1;

  __device__ MatrixDescriptor(uint32_t address, uint32_t group_bytes, uint32_t swizzle)
      : start_((address & kOffsetMask) / kUnitBytes),
        layout_(group_bytes / kUnitBytes | kVersion << (46 - 32) | swizzle << (61 - 32)) {}

  uint32_t start_;   // Bits 0-31. The leading-dimension offset is unused in both layouts.
  uint32_t layout_;  // Bits 32-63, beginning with the distance between groups of rows.
};

// The instruction descriptor of an m x n x 64 NVFP4 MMA, where m and n are the pair's totals. The
// fields left zero mean dense, K-major, not negated, and E4M3 scales from byte 0 of their cells.
__host__ __device__ constexpr uint32_t nvfp4_instruction_descriptor(uint32_t m, uint32_t n) {
  constexpr uint32_t kE2M1 = 1;
  const uint32_t a_type = kE2M1 << 7, b_type = kE2M1 << 10;
  return a_type | b_type | n / 8 << 17 | m / 128 << 27;
}

}  // namespace nvfp4::ptx
