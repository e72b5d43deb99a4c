// A loader: one thread that keeps a ring of packed operands full.
#pragma once

#include "kernels/sm90/tile.cuh"
#include "ptx/cluster.cuh"

namespace nvfp4::sm90 {

// Fills a ring with the tile's rows of A, or with its columns of the weights.
template <class Tile, class Ring, bool kOfA>
struct Loader {
  const Cta<Tile>& cta;
  Ring& ring;
  const typename Ring::Maps& maps;
  typename Ring::Cursor at;

  __device__ void load(Place place, uint32_t half) const {
    ring.load(at, maps, half, kOfA ? place.row + cta.first_decoded_row() : place.column,
              place.batch, kOfA ? cta.params.a_policy : cta.params.weight_policy);
  }

  // Everyone waits for the first stage, so it is asked for before the rest of the CTA is set up.
  __device__ void start(int reader_warps) const {
    init_barriers(ring.loaded, 1);
    init_barriers(ring.free, reader_warps);
    if constexpr (!kOfA && Tile::Op::kDependent) WeightPrefetch<Tile>::run(cta);
    ptx::griddepcontrol_wait();
    cta.template for_each_piece<true>(
        [&](Piece piece) { load(cta.locate(piece.tile), piece.first); });
  }

  // Filling the whole ring at once would delay the stages that are needed first. So it pauses after
  // the second, and for a tall tile, which has the time, after the first too.
  __device__ void run() {
    constexpr bool kTall = Tile::kRows > 64;
    uint32_t count = 0;
    cta.for_each_piece([&](Piece piece) {
      const Place place = cta.locate(piece.tile);
#pragma unroll 1
      for (uint32_t half = 0; half < piece.halves; half += 2, at.advance(), ++count) {
        if (count > 0) ring.wait_until_free(at), load(place, piece.first + half);
        if (count == 1 || (kTall && count == 0)) ring.wait_until_loaded({kTall ? at.stage : 0});
      }
    });
  }
};

}  // namespace nvfp4::sm90
