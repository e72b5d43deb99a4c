// From a consumer's sums to c, by way of its tray. The tensor cores mostly idle meanwhile, so the
// rows' factors come to shared memory during the main loop, and TMA does all the storing.
#pragma once

#include "kernels/sm90/output.cuh"
#include "kernels/sm90/output_linear.cuh"
#include "kernels/sm90_fp8/tile.cuh"
#include "ptx/mma.cuh"

namespace nvfp4::sm90_fp8 {

// A box must stop at its tile's last row, as the next may be another expert's, but TMA clips only
// at a tensor's edge. So both outer coordinates step by one row of c, and the first has an extent
// of one box. Starting it at y leaves kTrayRows - y rows, and the second says where they go.
template <class Tile>
struct RaggedRows {
  static constexpr int kRows = Tile::kTrayRows;

  static CUtensorMap map(const Problem& p) {
    const int64_t stride = 2ll * p.n;
    const uintptr_t origin = reinterpret_cast<uintptr_t>(p.c) - kRows * stride;
    return encode_tensor_map(
        reinterpret_cast<void*>(origin), CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, {p.n, kRows, p.m + 1ll},
        {stride, stride}, {Tile::kTrayColumns, kRows},
        Tile::kTrayColumns == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B);
  }

  __device__ static ptx::Box box(uint32_t column, uint32_t first, uint32_t count) {
    return {column, kRows - count, first + count};
  }
};

template <class Tile>
class Fp8Output {
 public:
  __device__ Fp8Output(const Cta<Tile>& cta, int consumer) : cta_(cta), consumer_(consumer) {}

  __device__ void fetch_factors(Place place) const {
    const float* factors = cta_.params.epilogue.row_factors + place.row;
#pragma unroll
    for (uint32_t first = 0; first < Tile::kRows; first += kWarpgroupThreads) {
      const uint32_t row = first + ptx::fresh_tid() % kWarpgroupThreads;
      const auto* from = reinterpret_cast<const char*>(factors + min(row, place.rows - 1));
      if (row < Tile::kRows) ptx::cp_async(cta_.shared.factors[consumer_][row], from, true);
    }
    ptx::cp_async_commit();
  }

  __device__ void store(const typename Tile::Epilogue& epilogue, typename Tile::Sums& sums,
                        Place place) const {
    const int row = ptx::fresh_tid() % 4 * 2, own = first_column<Tile>(), turn = twist<Tile>(own);
    const Tray<Tile> tray{cta_, place, consumer_};
    OutputFor<Tile> output{epilogue};
    output.read_columns(place.column + own, turn, cta_.params.n);
    ptx::cp_async_wait<0>();
    tray.wait_until_empty();

#pragma unroll
    for (int top = 0; top < Tile::kRows; top += Tile::kTrayRows) {
      if (top > 0 && top >= place.rows) break;
      float2 factors[Tile::kTrayRows / 8];  // Read first, since the tray's stores might alias them.
#pragma unroll
      for (int i = 0; i < Tile::kTrayRows / 8; ++i) {
        factors[i] = reinterpret_cast<float2&>(cta_.shared.factors[consumer_][top + 8 * i + row]);
      }
#pragma unroll
      for (int i = 0; i < Tile::kTrayRows / 8; ++i) {
        float outputs[2][Tile::kOwnColumns];
        output.finish(outputs, sums, top / 2 + 4 * i, {factors[i].x, factors[i].y});
        for (int r : {0, 1}) {
          untwist(outputs[r], turn);
          epilogue.store(tray.at(row + r, own) + (top + 8 * i) * Tile::kTrayColumns, outputs[r]);
        }
      }
      send(tray, top);
    }
    __syncwarp();
  }

 private:
  __device__ void send(const Tray<Tile>& tray, uint32_t top) const {
    ptx::fence_proxy_async();
    tray.sync();
    if (!tray.is_sender()) return;
    const Place& place = tray.place;
    const ptx::Box box =
        RaggedRows<Tile>::box(place.column + consumer_ * Tile::kTrayColumns, place.row + top,
                              min(place.rows - top, Tile::kTrayRows));
    ptx::tma_store(cta_.params.tray_map, box, shared_address(tray.at(top, 0)));
    ptx::bulk_commit_group();
  }

  const Cta<Tile>& cta_;
  const int consumer_;
};

}  // namespace nvfp4::sm90_fp8
