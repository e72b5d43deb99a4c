// In a dependent launch a CTA starts about a microsecond before it may read anything. Asking L2 for
// its first weights is safe even if the kernel before is still writing them.
#pragma once

#include "kernels/sm90/tile.cuh"
#include "ptx/tma_library.cuh"

namespace nvfp4::sm90 {

template <class Tile>
struct WeightPrefetch {
  __device__ static void run(const Cta<Tile>& cta) {
    if constexpr (!Tile::kRouted) {  // For experts, the kernel before decides which are read.
      cta.template for_each_piece<true>([&](Piece piece) { first_stages(cta, piece); });
    }
  }

 private:
  // As many as the loader asks for before it pauses.
  __device__ static void first_stages(const Cta<Tile>& cta, Piece piece) {
    using Ring = typename Tile::Weights;
    constexpr int kStages = Tile::kRows > 64 ? 1 : 2;
    const Place place = cta.locate(piece.tile);
    const auto& maps = cta.params.weights;
    for (int box = 0; box < kStages * Tile::kProducts; ++box) {
      const uint32_t i = box % Tile::kProducts, half = piece.first + box / Tile::kProducts * 2;
      ptx::tma_prefetch(maps.codes[i], Ring::codes_box(half, place.column, place.batch));
      ptx::tma_prefetch(maps.scales[i], Ring::scales_box(half, place.column, place.batch));
    }
  }
};

}  // namespace nvfp4::sm90
