// How the sums over parts of K come together, always in one order.
//
// First a panel's ways deal its octets of tokens among themselves, and each adds up its own. Then,
// of the twin warps in a cluster's CTAs, one collects what the others have.
#pragma once

#include "kernels/sm90_few/tile.cuh"

namespace nvfp4::sm90_few {

template <class Tile>
class Exchange {
 public:
  // All that needs no sums is worked out here, since after the last stage every cycle shows.
  __device__ Exchange(const Cta<Tile>& cta, const Seat<Tile>& seat) : cta_(cta), seat_(seat) {
    const Params<Tile>& p = cta.params;
    const u32 splits = cta.cut.splits, warp = seat.strip * cta.cut.consumers() + seat.consumer;
    const u32 group = p.splits.quotient(warp), collector = warp - group * splits;
    const u32 sender = cta.rank + (cta.rank <= collector) * splits - collector - 1;
    octets_ = p.octets_of_first_way << seat.way & ((1 << ceil_div(p.m, 8)) - 1);
    collects_ = cta.rank == collector;
    arrived_ = shared_address(&cta.barriers.sums_arrived[warp]);
    parcel_ = shared_address(cta.shared) + cta.layout.inbox + threadIdx.x % 32 * sizeof(float4) +
              (group * (splits - 1) + (collects_ ? 0 : sender)) * cta.layout.parcel_bytes;
    if (splits == 1) return;
    if (!collects_) {
      arrived_ = ptx::mapa(arrived_, collector), parcel_ = ptx::mapa(parcel_, collector);
    } else if (ptx::elect_sync()) {
      const u32 lanes = 8 * min(ceil_div(p.m, 2), 4), fours = (splits - 1) * __popc(octets_);
      ptx::mbarrier_arrive_expect_tx(arrived_, lanes * fours * sizeof(float4));
    }
  }

  // Returns a bit for each octet whose sums this thread now has whole.
  __device__ u32 add_up(typename Tile::Sums& sums) const {
    if (cta_.cut.ways > 1) add_ways(sums);
    if (!octets_ || threadIdx.x % 4 * 2 >= cta_.params.m) return 0;
    if (!collects_) return send(sums), 0;
    if (cta_.cut.splits > 1) collect(sums);
    return octets_;
  }

 private:
  static constexpr int kWarpBytes = 32 * sizeof(float4);

  __device__ static void add(float* sums, float4 more) {
    sums[0] += more.x, sums[1] += more.y, sums[2] += more.z, sums[3] += more.w;
  }

  __device__ void add_ways(typename Tile::Sums& sums) const {
    using Room = float4[Tile::kOctets][kWarpgroupThreads];
    Room* rooms = reinterpret_cast<Room*>(cta_.shared + cta_.layout.sums);
    const u32 thread = threadIdx.x % kWarpgroupThreads, consumers = cta_.cut.consumers();
    if (Tile::kSumsOverwriteRing) ptx::bar_sync(kRingIsRead, consumers * kWarpgroupThreads);
    for_each_octet<Tile>(sums, ~octets_, [&](float* s, int i) {
      rooms[seat_.consumer][i][thread] = {s[0], s[1], s[2], s[3]};
    });
    const u32 meeting = kWaysMeet + seat_.panel * kWarpgroupWarps + seat_.strip;
    if (!octets_) return ptx::bar_arrive(meeting, 32 * cta_.cut.ways);
    ptx::bar_sync(meeting, 32 * cta_.cut.ways);
#pragma unroll
    for (u32 way = 0; way < kMostWays; ++way) {
      const Room& room = rooms[way * cta_.cut.panels + seat_.panel];
      const u32 octets = way < cta_.cut.ways && way != seat_.way ? octets_ : 0;
      for_each_octet<Tile>(sums, octets, [&](float* s, int i) { add(s, room[i][thread]); });
    }
  }

  __device__ void send(typename Tile::Sums& sums) const {
    u32 to = parcel_;
    for_each_octet<Tile>(sums, octets_, [&](float* s, int) {
      ptx::st_async_v4(to, {s[0], s[1], s[2], s[3]}, arrived_);
      to += kWarpBytes;
    });
  }

  __device__ void collect(typename Tile::Sums& sums) const {
    ptx::mbarrier_wait(arrived_, 0);
    u32 sender = 0;
#pragma unroll 1
    do {
      u32 from = parcel_ + sender * cta_.layout.parcel_bytes;
      for_each_octet<Tile>(sums, octets_, [&](float* s, int) {
        const uint4 bits = ptx::ld_shared_v4(from);
        add(s, reinterpret_cast<const float4&>(bits));
        from += kWarpBytes;
      });
    } while (++sender < cta_.cut.splits - 1);
  }

  const Cta<Tile>& cta_;
  const Seat<Tile>& seat_;
  u32 octets_;  // A bit for each that this way adds up.
  bool collects_;
  u32 arrived_, parcel_;  // In the collector's CTA.
};

}  // namespace nvfp4::sm90_few
