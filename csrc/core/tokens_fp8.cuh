// Tokens in E4M3, under a factor for each, and the second rounding of weights that goes with them.
// The library's fp8.py says the same in torch.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "core/decode.cuh"
#include "ptx/math_library.cuh"

namespace nvfp4 {

// NVFP4 to E4M3, in registers. A code times its scale has up to 6 significant bits, and keeps 4.
//
// E4M3 spans less than such products do. So each row's scales in a stage are first multiplied by
// the power of two that brings the largest into [32, 64), and that stage's sum is divided by it.
struct ToFp8 {
  // The eight magnitudes of a block's codes, a byte each.
  struct alignas(8) Table {
    uint32_t low, high;
  };

  __device__ static Table table(__half2 scale) {
    const auto two = [scale](float first, float second) {
      return __hmul2(scale, __floats2half2_rn(first, second));  // Exact.
    };
    return {ptx::cvt_e4m3x4(two(0, 0.5f), two(1, 1.5f)), ptx::cvt_e4m3x4(two(2, 3), two(4, 6))};
  }

  // The first four codes of a word, and the last four.
  __device__ static uint2 word(uint32_t codes, Table table) {
    const uint32_t sizes = codes & 0x77777777, raised = codes << 4;
    const auto four = [&](uint32_t selector, uint32_t bytes_with_signs) {
      return ptx::lop3_select(0x80808080, ptx::prmt(raised, codes, bytes_with_signs),
                              ptx::prmt(table.low, table.high, selector));
    };
    return {four(sizes, 0x5140), four(sizes >> 16, 0x7362)};
  }

  // For two rows at once, from their largest scales. Both that and the result are fp16.
  __device__ static uint32_t multipliers(__half2 largest) {
    constexpr uint32_t kExponents = 0x7C007C00, kOf32 = 20 << 10, kOf1 = 15 << 10;
    const __half2 positive = __hmax2(largest, __float2half2_rn(0x1p-9f));
    return (kOf32 + kOf1) * 0x10001 - (reinterpret_cast<const uint32_t&>(positive) & kExponents);
  }

  // One over the first or second of those.
  __device__ static float divisor(uint32_t multipliers, int row) {
    const uint32_t exponent = row ? multipliers >> 3 & 0x0F800000 : multipliers << 13 & 0x0F800000;
    return __uint_as_float(((127 + 15) << 23) - exponent);
  }
};

// A row is padded to a multiple of 128, and each 128 are in the order in which a quad of lanes
// decodes the weights.
struct Fp8 {
  static constexpr bool kPacked = false;
  static constexpr float kSumScale = 1;
  static constexpr int kLineK = 128;

  // Of 128 values, the 16 bytes at `vector` hold 4 from each lane's 32. This is the first of those.
  __device__ static int first_of(int vector, int lane) { return 32 * lane + 4 * vector; }

  static int64_t row_bytes(int k) { return (k + kLineK - 1ll) / kLineK * kLineK; }
};

}  // namespace nvfp4
