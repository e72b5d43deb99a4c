// One block-scaled mma.sync on registers as they are given, so that the layout is the test's to
// say.
#include "helpers.cuh"

struct Registers {
  u32 a[4], b[2], sfa, sfb;
  float c[4];
};

#define MMA(kind, type)                                                                            \
  PTX("mma.sync.aligned.m16n8k64.row.col." kind ".f32.e2m1.e2m1.f32." type                         \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, {%10}, {%11, %12},"        \
      " {%13}, {%14, %15};" : "+f"(r.c[0]),                                                        \
      "+f"(r.c[1]), "+f"(r.c[2]), "+f"(r.c[3]) : "r"(r.a[0]), "r"(r.a[1]), "r"(r.a[2]),            \
      "r"(r.a[3]), "r"(r.b[0]), "r"(r.b[1]), "r"(r.sfa), "h"(select.x), "h"(select.y), "r"(r.sfb), \
      "h"(select.z), "h"(select.w))

__global__ void multiply(int form, ushort4 select, const Registers* input, float4* output) {
  Registers r = input[threadIdx.x];
  if (form == 0) MMA("kind::mxf4nvf4.block_scale.scale_vec::4X", "ue4m3");
  if (form == 1) MMA("kind::mxf4nvf4.block_scale.scale_vec::2X", "ue8m0");
  if (form == 2) MMA("kind::mxf4.block_scale", "ue8m0");
  output[threadIdx.x] = {r.c[0], r.c[1], r.c[2], r.c[3]};
}

ENTRY(const Registers* input, const int64_t* s, float4* output) {
  multiply<<<1, 32>>>(s[0], make_ushort4(s[1], s[2], s[3], s[4]), input, output);
}
