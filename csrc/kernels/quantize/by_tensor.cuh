// Tokens to NVFP4 under one factor, in one pass at the speed of memory.
//
// A thread takes one group of 16 values from each of the rows r, r + 32, r + 64 and r + 96,
// whose scales are neighbours in the blocked layout. Successive threads take successive groups, so
// a warp reads 1 KiB of each row and has all four in flight at once. The grid covers the scales'
// padding too.
#pragma once

#include "core/encode.cuh"
#include "host/plan.h"
#include "kernels/quantize/rows.h"
#include "ptx/cluster.cuh"

namespace nvfp4::by_tensor {

constexpr int kThreads = 128;
constexpr int kRowsPerThread = 4;
constexpr int kRowStep = kScaleBlockRows / kRowsPerThread;

// A scale block is one CTA's worth of work, so no thread is left over.
static_assert(kThreads == kRowStep * kGroupsPerBlock);

struct Params {
  Rows x;
  Factor global_scale;
  uint2* codes;
  uint32_t* scales;
};

// The groups that this thread owns. Some may lie in the padding.
struct Share {
  __device__ explicit Share(const Rows& x) : rows(x.rows), groups(x.k / kGroupK) {
    blocks_across = ceil_div(x.k, kScaleBlockK);
    const uint32_t thread = blockIdx.x * kThreads + threadIdx.x;
    const uint32_t line = thread / (blocks_across * kGroupsPerBlock);
    group = thread % (blocks_across * kGroupsPerBlock);
    first_row = line / kRowStep * kScaleBlockRows + line % kRowStep;
  }

  __device__ int row(int i) const { return first_row + i * kRowStep; }
  __device__ bool is_real(int i) const { return row(i) < rows && group < groups; }

  // Of the word that holds row(i)'s four scales in this thread's scale block.
  __device__ int64_t scale_word_index(int i) const {
    const int64_t block =
        int64_t{first_row / kScaleBlockRows} * blocks_across + group / kGroupsPerBlock;
    return (block * kScaleBlockBytes + scale_word_offset(first_row)) / 4 + i;
  }

  int rows, groups, blocks_across, first_row, group;
};

// Starts every load before any is needed. Padding reads as zeros.
template <class Pair>
__device__ void load(const Rows& x, const Share& share, Group<Pair> (&to)[kRowsPerThread]) {
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    const char* row = static_cast<const char*>(x.data) + share.row(i) * x.row_stride_bytes;
    const uint4* from = reinterpret_cast<const uint4*>(row) + 2 * share.group;
    to[i].vectors[0] = share.is_real(i) ? from[0] : uint4{};
    to[i].vectors[1] = share.is_real(i) ? from[1] : uint4{};
  }
}

// Four neighbouring lanes hold a 4 x 4 matrix of bytes, a word each. Each gets a column instead.
__device__ uint32_t transpose_in_quad(uint32_t word) {
  word = __byte_perm(word, __shfl_xor_sync(~0u, word, 1), threadIdx.x & 1 ? 0x3715 : 0x6240);
  return __byte_perm(word, __shfl_xor_sync(~0u, word, 2), threadIdx.x & 2 ? 0x3276 : 0x5410);
}

template <class Pair>
__global__ void __launch_bounds__(kThreads) quantize_kernel(const Params params) {
  const Share share(params.x);
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();

  Group<Pair> groups[kRowsPerThread];
  load(params.x, share, groups);
  const float global_scale = params.global_scale.read();
  const float inverse_global = 1.0f / global_scale;

  uint32_t scales = 0;  // A byte for each row.
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    if (!share.is_real(i)) continue;
    const EncodedGroup encoded = encode(groups[i], global_scale, inverse_global, kE4m3MinNormal);
    params.codes[int64_t{share.row(i)} * share.groups + share.group] = encoded.codes;
    scales |= encoded.scale << 8 * i;
  }
  // One word instead of four scattered bytes: 5% of the kernel's time on an H200.
  params.scales[share.scale_word_index(threadIdx.x % 4)] = transpose_in_quad(scales);
}

inline Plan plan(const QuantizeCall& call) {
  const int64_t blocks = blocked_scale_bytes(call.rows, call.k) / kScaleBlockBytes;
  require(blocks <= UINT32_MAX / kThreads, "x must have fewer than 2^38 elements once padded, ",
          "but is ", call.rows, " x ", call.k);
  if (blocks == 0) return {};
  const bool bfloat16 = call.x_type == FloatType::kBfloat16;
  const Params params{Rows(call),
                      {call.factor1, float(call.value)},
                      static_cast<uint2*>(call.codes),
                      static_cast<uint32_t*>(call.scales)};
  return make_plan(bfloat16 ? quantize_kernel<__nv_bfloat162> : quantize_kernel<__half2>, params,
                   blocks, 1, kThreads, 0);
}

}  // namespace nvfp4::by_tensor
