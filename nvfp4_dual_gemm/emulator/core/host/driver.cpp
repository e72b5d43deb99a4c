// Stands in for the CUDA driver's tensor-map encoder, with the limits that cuda.h documents.
#include <cuda.h>

#include <algorithm>

#include "host/device.h"
#include "isa/tensor_map.h"

using namespace emu;

namespace {

constexpr int kDriverVersion = 13000;

struct ElementType {
  int bits;
  const char* name;
};

ElementType element_type(CUtensorMapDataType type) {
  static constexpr ElementType kTypes[] = {{8, "u8"},   {16, "u16"},  {32, "u32"}, {32, "s32"},
                                           {64, "u64"}, {64, "s64"},  {16, "f16"}, {32, "f32"},
                                           {64, "f64"}, {16, "bf16"}, {32, "f32"}};
  if (type == CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN8B) return {4, "u8"};
  if (size_t(type) >= std::size(kTypes))
    fault("unsupported", "the tensor-map data type ", type, " is not implemented");
  return kTypes[type];
}

void require_of_map(bool holds, const char* rule, i64 value) {
  if (!holds) fault("tensor-map", "cuTensorMapEncodeTiled: ", rule, ", but is ", value);
}

// Dimensions of one element are never stepped along, so their strides mean nothing.
void note_shrinking_strides(const TensorMap& map) {
  u64 largest = 0;
  for (int dim = 1; dim < map.rank; ++dim) {
    if (map.sizes[dim] == 1) continue;
    if (map.strides[dim - 1] < largest) {
      device().session.outcome.departures.try_emplace(
          "stride-order",
          text("a tensor map has the strides ", json_list(map.strides, map.rank - 1),
               ", where the driver's documentation has them grow"));
    }
    largest = std::max(largest, map.strides[dim - 1]);
  }
}

// Like the 580 driver, it counts elements, and so overrates a tensor that overlaps itself.
bool seems_large(const TensorMap& map) {
  double bytes = map.element_bits / 8.0;
  for (int dim = 0; dim < map.rank; ++dim) bytes *= map.sizes[dim];
  return bytes >= TensorMap::kLargeWindowBytes;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

CUresult cuTensorMapEncodeTiled(CUtensorMap* encoded, CUtensorMapDataType type, cuuint32_t rank,
                                void* base, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  const cudaError_t status = guarded([&] {
    if (interleave != CU_TENSOR_MAP_INTERLEAVE_NONE || swizzle > CU_TENSOR_MAP_SWIZZLE_128B) {
      fault("unsupported",
            "interleaved tensor maps, and swizzles with wide atoms, are not implemented");
    }
    const ElementType element = element_type(type);
    TensorMap map = {reinterpret_cast<u64>(base)};
    const u64 misplacement = reinterpret_cast<u64>(encoded) % 64;
    require_of_map(!misplacement, "the map's address modulo 64 must be 0", misplacement);
    require_of_map(rank >= 1 && rank <= TensorMap::kMaxRank, "the rank must be 1 to 5", rank);
    require_of_map(map.base && map.base % 16 == 0, "the base must be a positive multiple of 16",
                   map.base);
    require_of_map(promotion <= CU_TENSOR_MAP_L2_PROMOTION_L2_256B, "the promotion must be 0 to 3",
                   promotion);
    require_of_map(!fill || parse_type(element.name)->format,
                   "the type of a NaN-filled map must be a float", type);
    for (u32 dim = 0; dim < rank; ++dim) {
      require_of_map(sizes[dim] >= 1 && sizes[dim] <= u64{1} << 32, "each size must be 1 to 2^32",
                     sizes[dim]);
      require_of_map(box[dim] >= 1 && box[dim] <= 256, "each box size must be 1 to 256", box[dim]);
      require_of_map(steps[dim] >= 1 && steps[dim] <= 8, "each element stride must be 1 to 8",
                     steps[dim]);
      map.sizes[dim] = sizes[dim], map.box[dim] = box[dim], map.steps[dim] = steps[dim];
      if (dim == 0) continue;
      const u64 stride = map.strides[dim - 1] = strides[dim - 1];
      require_of_map(stride % 16 == 0 && stride < u64{1} << 40,
                     "each stride must be a multiple of 16 below 2^40", stride);
    }
    map.magic = TensorMap::kMagic;
    map.rank = rank;
    map.element_bits = element.bits;
    map.swizzle_bytes = swizzle ? 16 << swizzle : 0;
    map.fills_nan = fill;
    const bool is_blackwell = device().session.options.gpu.arch >= 100;
    map.flags = is_blackwell && seems_large(map) ? TensorMap::kLargeWindowFlag : 0;
    std::strcpy(map.element_type, element.name);
    require_of_map(sizes[0] * element.bits % 8 == 0,
                   "the inner size of a 4-bit tensor must be even", sizes[0]);
    require_of_map(box[0] * element.bits % 128 == 0,
                   "the box's inner size must make a multiple of 16 bytes", box[0]);
    require_of_map(!swizzle || map.row_bytes() <= map.swizzle_bytes,
                   "the box's width in bytes must not exceed the swizzle's", map.row_bytes());
    note_shrinking_strides(map);

    *encoded = {};
    std::memcpy(encoded, &map, sizeof map);
    device().session.tensor_maps.push_back(text(
        "{\"data_type\": ", type, ", \"address\": ", map.base,
        ", \"sizes\": ", json_list(sizes, rank), ", \"strides\": ", json_list(strides, rank - 1),
        ", \"box\": ", json_list(box, rank), ", \"swizzle_bytes\": ", map.swizzle_bytes,
        ", \"encoded\": ", json_hex(encoded, sizeof *encoded), "}"));
  });
  return status ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return *version = kDriverVersion, CUDA_SUCCESS; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = kDriverVersion, cudaSuccess; }
CUresult cuGetErrorString(CUresult status, const char** words) {
  return *words = cudaGetErrorString(cudaError_t(status)), CUDA_SUCCESS;
}
CUresult cuGetErrorName(CUresult status, const char** words) {
  return cuGetErrorString(status, words);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  static const std::map<std::string_view, void*> kFunctions = {
      {"cuTensorMapEncodeTiled", reinterpret_cast<void*>(cuTensorMapEncodeTiled)},
      {"cuDriverGetVersion", reinterpret_cast<void*>(cuDriverGetVersion)},
      {"cuGetErrorString", reinterpret_cast<void*>(cuGetErrorString)},
      {"cuGetErrorName", reinterpret_cast<void*>(cuGetErrorName)}};
  const bool is_known = kFunctions.count(name);
  *function = is_known ? kFunctions.at(name) : nullptr;
  if (result) *result = is_known ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return is_known ? cudaSuccess
                  : guarded([&] { fault("unsupported", name, " is not implemented"); });
}
cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult* result) {
  return cudaGetDriverEntryPointByVersion(name, function, CUDA_VERSION, flags, result);
}

}  // extern "C"
#pragma GCC visibility pop
