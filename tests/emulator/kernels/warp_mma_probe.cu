// mma.sync on dense matrices, a warp for each, with the fragments that the manual describes.
#include "helpers.cuh"

struct Operands {
  u32 a[16][8], b[8][8];  // Rows of 16 halves; b is transposed.
  float c[16][8];
};

#define MMA(shape, type, x, y)                                                                   \
  PTX("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, " x ", " y \
      ", {%0, %1, %2, %3};" : "+f"(sums[0]),                                                     \
      "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(in.a[row][pair]),                        \
      "r"(in.a[row + 8][pair]), "r"(in.a[row][pair + 4]), "r"(in.a[row + 8][pair + 4]),          \
      "r"(in.b[row][pair]), "r"(in.b[row][pair + 4]))

__global__ void multiply(int form, const Operands* input, float (*output)[16][8]) {
  const Operands& in = input[blockIdx.x];
  const int row = threadIdx.x / 4, pair = threadIdx.x % 4;
  float sums[4];
  for (int i = 0; i < 4; ++i) sums[i] = in.c[row + i / 2 * 8][2 * pair + i % 2];
  if (form == 0) MMA("m16n8k16", "f16", "{%4, %5, %6, %7}", "{%8, %9}");
  if (form == 1) MMA("m16n8k16", "bf16", "{%4, %5, %6, %7}", "{%8, %9}");
  if (form == 2) MMA("m16n8k8", "f16", "{%4, %5}", "{%8}");
  if (form == 3) MMA("m16n8k8", "bf16", "{%4, %5}", "{%8}");
  if (form == 4) {
    PTX("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(
        reinterpret_cast<u32&>(sums[0])) : "r"(in.b[row][pair]));
  }
  for (int i = 0; i < 4; ++i) output[blockIdx.x][row + i / 2 * 8][2 * pair + i % 2] = sums[i];
}

ENTRY(const Operands* input, const int64_t* settings, float (*output)[16][8]) {
  multiply<<<settings[1], 32>>>(settings[0], input, output);
}
