// In a dependent launch a CTA starts about a microsecond before it may read anything. Asking L2 for
// its first weights is safe even if the kernel before is still writing them.
#pragma once

#include "library/ptx.cuh"
#include "sm90/feed.cuh"

namespace nvfp4 {

template <class Epilogue, bool kRouted>
struct Library;

// Not for experts, as the kernel before decides which are read.
template <class Epilogue, class Tile>
__device__ void before_waiting(Library<Epilogue, false>, const sm90::Cta<Tile>& cta) {
  cta.template for_each_piece<true>([&](sm90::Piece piece) {
    const sm90::Place place = cta.locate(piece.tile);
    const auto& maps = cta.params.weights;
    // As many stages as the loader asks for before it pauses.
    constexpr int kStages = Tile::kRows > 64 ? 1 : 2;
    for (int box = 0; box < kStages * Tile::kProducts; ++box) {
      const uint32_t i = box % Tile::kProducts, half = piece.first + box / Tile::kProducts * 2;
      ptx::tma_prefetch(maps.codes[i], {half * (kStageRowBytes / 2), place.column, place.batch});
      ptx::tma_prefetch(maps.scales[i], {half * (kStageScaleElements / 2),
                                         place.column / kScaleBlockRows, place.batch});
    }
  });
}

}  // namespace nvfp4
