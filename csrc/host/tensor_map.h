// Tensor maps for codes, scales and the output.
//
// Every map has the coordinates (along K or N, along rows, batch) and the tensor's true extents.
// So a box that hangs over an edge loads zeros or stores nothing, and kernels need no edge cases.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <array>

#include "core/features.h"
#include "core/pipeline.cuh"
#include "core/problem.h"
#include "host/error.h"

namespace nvfp4 {

// Taken through the runtime so that nothing links to libcuda, and a build loads without a driver.
inline PFN_cuTensorMapEncodeTiled_v12000 find_tensor_map_encoder() {
  void* encoder = nullptr;
  cudaDriverEntryPointQueryResult found;
  NVFP4_CHECK_CUDA(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encoder, 12000,
                                                    cudaEnableDefault, &found));
  require(found == cudaDriverEntryPointSuccess, "the driver has no cuTensorMapEncodeTiled");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(encoder);
}

// On Blackwell, a box that hangs over an edge may touch any of the 128 KiB from the tensor's start,
// unless bit 85 of the map is clear. Some drivers set it for a tensor that spans less, if that is
// not dense, and a load can then fault. NVIDIA's remedy is to clear it: see the known issues of
// driver 595.71.05.
inline void keep_loads_within_span(CUtensorMap& map, int64_t span_bytes) {
  if (NVFP4_HAS_FP4 && span_bytes < 128 * 1024) map.opaque[85 / 64] &= ~(1ull << 85 % 64);
}

inline CUtensorMap encode_tensor_map(const void* data, CUtensorMapDataType type, int element_bytes,
                                     std::array<int64_t, 3> extents,
                                     std::array<int64_t, 2> stride_bytes, std::array<int, 3> box,
                                     CUtensorMapSwizzle swizzle) {
  static const auto encode = find_tensor_map_encoder();
  const cuuint64_t sizes[] = {cuuint64_t(extents[0]), cuuint64_t(extents[1]),
                              cuuint64_t(extents[2])};
  const cuuint64_t strides[] = {cuuint64_t(stride_bytes[0]), cuuint64_t(stride_bytes[1])};
  const cuuint32_t box_sizes[] = {cuuint32_t(box[0]), cuuint32_t(box[1]), box[2] ? box[2] : 1u};
  const cuuint32_t steps[] = {1, 1, 1};
  alignas(128) CUtensorMap map;
  const CUresult status =
      encode(&map, type, 3, const_cast<void*>(data), sizes, strides, box_sizes, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_NONE,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "cuTensorMapEncodeTiled failed with CUresult ", int(status));
  keep_loads_within_span(map, extents[0] * element_bytes + (extents[1] - 1) * stride_bytes[0] +
                                  (extents[2] - 1) * stride_bytes[1]);
  return CUtensorMap(map);  // A copy, as g++ may not align the caller's temporary for the driver.
}

// A box is one stage of `box_rows` rows, swizzled. Stage s starts at x = s * kStageRowBytes.
inline CUtensorMap codes_map(const Problem& p, const Operand& codes, int rows, int box_rows) {
  return encode_tensor_map(codes.data, CU_TENSOR_MAP_DATA_TYPE_UINT8, 1, {p.k / 2, rows, p.l},
                           {codes.row_stride_bytes, codes.batch_stride_bytes},
                           {kStageRowBytes, box_rows}, CU_TENSOR_MAP_SWIZZLE_128B);
}

// Scales travel as 8-byte elements, since a box may be only 256 elements wide.
inline constexpr int kStageScaleElements = kStageScaleBytes / 8;

// A box is one stage of `box_blocks` 128-row blocks. Stage s starts at x = s * kStageScaleElements.
inline CUtensorMap scales_map(const Problem& p, const Operand& operand, int rows, int box_blocks) {
  const int64_t block_row_bytes = int64_t{p.k / kScaleBlockK} * kScaleBlockBytes;
  return encode_tensor_map(operand.scales, CU_TENSOR_MAP_DATA_TYPE_INT64, 8,
                           {block_row_bytes / 8, ceil_div(rows, kScaleBlockRows), p.l},
                           {block_row_bytes, operand.scales_batch_stride_bytes},
                           {kStageScaleElements, box_blocks}, CU_TENSOR_MAP_SWIZZLE_NONE);
}

// Serves fp16 and bf16 alike: a copy sees only 16-bit elements.
inline CUtensorMap output_map(const Problem& p, int box_columns, int box_rows,
                              CUtensorMapSwizzle swizzle) {
  const int64_t row_bytes = int64_t{p.n} * 2;
  return encode_tensor_map(p.c, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, {p.n, p.m, p.l},
                           {row_bytes, row_bytes * p.m}, {box_columns, box_rows}, swizzle);
}

}  // namespace nvfp4
