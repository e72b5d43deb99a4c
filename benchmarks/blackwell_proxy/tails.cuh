// Ways for the eight epilogue warps to store a CTA's outputs. A thread brings 16 at a time.
//
// The values mean nothing, so each tail has only to write the right addresses with the right
// instructions. What a thread holds is what one shape of tcgen05.ld would have given it.
#pragma once

#include "ptx/cluster.cuh"
#include "ptx/memory.cuh"
#include "tilings.cuh"

namespace nvfp4::proxy {

template <class Tiling>
struct Warp {
  const Params& p;
  Cta cta;
  uint32_t quarter, half, lane;  // Two halves share each quarter of the rows.
  uint32_t staging;

  __device__ uint32_t row(int group) const { return Tiling::row_of(cta, group) + quarter * 32; }
  __device__ uint32_t strip_row(int strip) const { return row(2 * half + strip % 2); }
  __device__ uint32_t first_column() const { return cta.across * Tiling::kColumns; }

  __device__ void store(uint32_t row, uint32_t column, uint4 v) const {
    asm volatile("st.global.L1::no_allocate.v4.b32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(p.output + row * p.n + column), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
                 : "memory");
  }

  // Returns where the strip starts.
  __device__ uint32_t stage_strip(int strip, const uint4 (&v)[2]) const {
    const uint32_t start = staging + strip * sm100::kStripBytes;
    for (int i = 0; i < 2; ++i) {
      ptx::stmatrix_x4(start + lane % 8 * 128 + ((4 * i + lane / 8) ^ lane % 8) * 16, v[i]);
    }
    return start;
  }
};

struct NoStores {
  template <class Warp>
  __device__ static void store(const Warp&, int, const uint4 (&)[2]) {}
};

// Four lanes write 16 bytes of a row, as the contest's entries do.
struct HalfSectors {
  template <class Warp>
  __device__ static void store(const Warp& w, int strip, const uint4 (&v)[2]) {
    const uint32_t row = w.strip_row(strip) + w.lane / 4;
    uint16_t* to = w.p.output + row * w.p.n + w.first_column() + strip / 2 * 64 + w.lane % 4 * 2;
    for (int i = 0; i < 8; ++i) {
      reinterpret_cast<uint32_t*>(to)[4 * i] = reinterpret_cast<const uint32_t*>(v)[i];
    }
  }
};

// A lane writes a sector of its own row. Hopper needs two instructions for that.
struct RowPerLane {
  template <class Tiling>
  __device__ static void store(const Warp<Tiling>& w, int run, const uint4 (&v)[2]) {
    const uint32_t column = w.first_column() + w.half * Tiling::kColumns / 2 + run * 16;
    for (int i = 0; i < 2; ++i) w.store(w.row(0) + w.lane, column + i * 8, v[i]);
  }
};

// Two lanes write a sector, which makes the requests of Blackwell's 256-bit row-per-lane stores.
// A third of the gathered columns come in runs of 8, and so in half sectors.
struct Sectors {
  template <class Tiling>
  __device__ static void store(const Warp<Tiling>& w, int run, const uint4 (&v)[2]) {
    for (int i = 0; i < 2; ++i) {
      const uint32_t row = w.row(0) + i * 16 + w.lane / 2, part = w.lane % 2 * 8;
      if (!Tiling::kGathersColumns) {
        w.store(row, w.first_column() + w.half * Tiling::kColumns / 2 + run * 16 + part, v[i]);
      } else if (run < 2) {
        w.store(row, Tiling::piece_column(w.cta, 0) + w.half * 64 + run * 32 + part, v[i]);
      } else {
        w.store(w.row(0) + w.lane, Tiling::piece_column(w.cta, 1) + w.half * 64 + i * 32, v[i]);
      }
    }
  }
};

// A strip passes through shared memory, and eight lanes write each 128-byte line.
struct WholeLines {
  template <class Warp>
  __device__ static void store(const Warp& w, int strip, const uint4 (&v)[2]) {
    const uint32_t start = w.stage_strip(strip, v);
    __syncwarp();
    uint4 lines[2];
    for (int i = 0; i < 2; ++i) {
      const uint32_t row = 4 * i + w.lane / 8;
      lines[i] = ptx::ld_shared_v4(start + row * 128 + (w.lane % 8 ^ row) * 16);
    }
    for (int i = 0; i < 2; ++i) {
      w.store(w.strip_row(strip) + 4 * i + w.lane / 8,
              w.first_column() + strip / 2 * 64 + w.lane % 8 * 8, lines[i]);
    }
  }
};

// The kernel's way.
struct TmaStrips {
  template <class Warp>
  __device__ static void store(const Warp& w, int strip, const uint4 (&v)[2]) {
    const uint32_t start = w.stage_strip(strip, v);
    ptx::fence_proxy_async();
    __syncwarp();
    if (ptx::elect_sync()) {
      const uint32_t row = w.strip_row(strip);
      ptx::tma_store(w.p.c, {w.first_column() + strip / 2 * 64, row, 0}, start);
    }
    __syncwarp();
  }
};

}  // namespace nvfp4::proxy
