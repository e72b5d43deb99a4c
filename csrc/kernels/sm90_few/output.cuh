// From whole sums to c, straight from registers.
//
// A thread's factors and bias are requested before the main loop and first used after it. They are
// seldom in L2, and a wait for them at either end would show.
#pragma once

#include "kernels/sm90_few/tile.cuh"

namespace nvfp4::sm90_few {

// A Factor whose part in device memory has been requested.
struct EarlyFactor {
  float loaded = 1;

  __device__ void request(Factor f, int index = 0) {
    if (f.on_device) loaded = f.on_device[index];
  }
  __device__ Factor in_place_of(Factor f) const { return {nullptr, f.value * loaded}; }
};

template <class Epilogue>
struct GatedColumn {
  EarlyFactor gate, up;

  __device__ GatedColumn(const typename Epilogue::Params& p, u32 /*column*/) {
    gate.request(p.alpha1), up.request(p.alpha2);
  }

  // Calls store(token, epilogue, outputs) for each of the two tokens of four sums.
  template <class Store>
  __device__ void finish(typename Epilogue::Params p, float sum_scale, float* s,
                         Store store) const {
    p.alpha1 = gate.in_place_of(p.alpha1), p.alpha2 = up.in_place_of(p.alpha2);
    const Epilogue e(p, sum_scale, 0);
    e.early(s[0], s[1], 1, 1);
    for (int t : {0, 1}) store(t, e, {e.combine(s[t], s[2 + t], 1)});
  }
};

// Compare GatedColumn.
template <class Epilogue>
struct LinearColumns {
  EarlyFactor alphas[2];
  uint16_t biases[2] = {0x8000, 0x8000};  // -0 in either format, which changes no sum.

  __device__ LinearColumns(const typename Epilogue::Params& p, u32 first) {
    for (int i : {0, 1}) {
      alphas[i].request(p.alpha, p.alpha_by_column ? first + i : 0);
      if (p.bias) biases[i] = p.bias[first + i];
    }
  }

  template <class Store>
  __device__ void finish(const typename Epilogue::Params& p, float sum_scale, float* s,
                         Store store) const {
    const Epilogue e(p, sum_scale, 0);
    const auto output = [&](int t, int i) {
      return e.finish(s[2 * i + t], 1,
                      {alphas[i].in_place_of(p.alpha).value, e.widened(biases[i])});
    };
    for (int t : {0, 1}) store(t, e, {output(t, 0), output(t, 1)});
  }
};

template <class Tile>
class Output {
 public:
  __device__ Output(const Cta<Tile>& cta, const Seat<Tile>& seat)
      : p_(cta.params), columns_(p_.epilogue, min(seat.column, p_.n - 2)) {
    const u32 token = Tile::kTokens == 1 ? 0 : threadIdx.x % 4 * 2;  // This spares a register.
    c_ = p_.c + uint64_t{token} * p_.n + seat.column;
    tokens_ = seat.column < p_.n ? p_.m - token : 0;
  }

  // `octets` has a bit for each that is to be stored.
  __device__ void store(typename Tile::Sums& sums, u32 octets, float sum_scale) const {
    for_each_octet<Tile>(sums, octets, [&](float* four, int octet) {
      columns_.finish(p_.epilogue, sum_scale, four, [&](int t, const Epilogue& e, const Values& v) {
        const int token = 8 * octet + t;
        if (token < Tile::kTokens && token < tokens_) e.store(c_ + uint64_t{p_.n} * token, v);
      });
    });
  }

 private:
  using Epilogue = typename Tile::Epilogue;
  using Values = float[2 / Tile::kProducts];

  const Params<Tile>& p_;
  const std::conditional_t<Tile::kGated, GatedColumn<Epilogue>, LinearColumns<Epilogue>> columns_;
  uint16_t* c_;  // For this thread's first token,
  int tokens_;   // and how many there are from that one on.
};

}  // namespace nvfp4::sm90_few
