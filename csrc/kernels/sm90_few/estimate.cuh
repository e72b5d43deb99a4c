// What a call should cost, and so how it is cut.
#pragma once

#include <algorithm>

#include "host/config.h"
#include "kernels/sm90_few/tile.cuh"

namespace nvfp4::sm90_few {

// In microseconds on an H200. benchmarks/fit/sm90_few.py fits them.
namespace cost {
inline constexpr double kStart = 1.17, kWave = 1.3, kByConsumer = 0.129, kByOctet = 0.0602;
inline constexpr double kPanelOfOne = 0.222, kPanel = 0.231, kPanelByOctet = 0.00952;
inline constexpr double kTokensByOctet = 0.0388, kFewConsumers = 0.398, kRoomy = 0.973;
inline constexpr double kFeed = 0.227, kAlone = 2.04, kAloneRoomy = 2.16;
inline constexpr double kSharedByOctet = 0.0539, kSharedBySize = 0.0353, kMegabyte = 0.239;
inline constexpr double kOutputBySize = 0.00945, kWays = 0.0582, kWaysBySize = 0.0118;
inline constexpr double kBySplit = 0.0809, kSplitBySize = 0.0458;
}  // namespace cost

template <class Tile>
int64_t tile_count(const Problem& p, Cut cut) {
  return ceil_div(ceil_div(p.n, kScaleBlockRows) * Tile::kBlockPanels, cut.panels);
}

// The main loop is limited by instruction issue, by the feeders, by shared memory's bandwidth, by
// the consumer with the most stages, or by memory. Where two come close, both show.
template <class Tile>
double microseconds(const Problem& p, Cut cut, int64_t waves) {
  using namespace cost;
  const double octets = Tile::kTokens / 8, size = octets * cut.panels, consumers = cut.consumers();
  const int stages = ceil_div(ceil_div(p.k, kStageK), cut.splits);
  const double panel = Tile::kTokens == 1 ? kPanelOfOne : kPanel + kPanelByOctet * octets;
  const bool roomy = Tile::kRows <= 16 && consumers <= 4;
  const double limits[] = {
      stages * (panel * cut.panels + kTokensByOctet * octets) *
          (1 + kFewConsumers / (consumers * consumers)) * (roomy ? kRoomy : 1),
      stages * kFeed,
      stages * (kSharedByOctet * octets + kSharedBySize * size),
      ceil_div(stages, cut.ways) * (roomy ? kAloneRoomy : kAlone) * panel,
      kMegabyte * 9e-6 / 16 * Tile::kProducts * p.n * p.k / waves,
  };
  double powers = 0;
  for (double limit : limits) powers += std::pow(limit, 8);
  const double ends = kWave + kByConsumer * consumers + kByOctet * octets + kOutputBySize * size +
                      (cut.ways > 1) * (kWays + kWaysBySize * size * cut.ways) +
                      (cut.splits - 1) * (kBySplit + kSplitBySize * size / cut.splits);
  return kStart + waves * (std::pow(powers, 1.0 / 8) + ends);
}

}  // namespace nvfp4::sm90_few
