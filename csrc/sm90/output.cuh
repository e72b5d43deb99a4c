// What a Hopper consumer does after its last wgmma: join the halves of K, apply the gate, store.
#pragma once

#include "ptx/cluster.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/tma.cuh"
#include "sm90/tile.cuh"

namespace nvfp4::sm90 {

// A thread's part of one panel, whose sums come in fours. Those at 4i are the gate for rows
// 8i + 2c and 8i + 2c + 1 of the slot, then the up value for the same two, where c is the lane's
// place in its quad. The quad picks the column.
template <class Tile>
using PanelSums = float[Tile::kRows / 2];

// Named barriers: one for each panel's store, then one for each consumer's turn.
inline constexpr int kFirstPanelBarrier = 1;
inline constexpr int kFirstTurnBarrier = 8;

// One panel on its way out.
template <class Tile>
class PanelOutput {
 public:
  __device__ PanelOutput(const Params<typename Tile::Op>& params, typename Tile::Shared& shared,
                         int panel)
      : panel_(panel),
        scratch_(find_scratch(params, shared, panel)),
        arrived_(ptx::shared_address(&shared.peer_sums_arrived[panel])) {}

  // The second half of the sums is for the rows that the peer finishes.
  __device__ void send_half(const PanelSums<Tile>& sums, uint32_t peer) const {
    if (thread() == 0) ptx::mbarrier_arrive_expect_tx(arrived_, sizeof scratch_.peer_sums);
    const uint32_t inbox = ptx::mapa(ptx::shared_address(&scratch_.peer_sums[0][thread()]), peer);
    const uint32_t arrived = ptx::mapa(arrived_, peer);
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      const float* s = &sums[4 * (kFours + i)];
      ptx::st_async_v4(inbox + i * sizeof scratch_.peer_sums[0], {s[0], s[1], s[2], s[3]}, arrived);
    }
  }

  __device__ void add_peers_half(PanelSums<Tile>& sums) const {
    ptx::mbarrier_wait(arrived_, 0);
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      float* s = &sums[4 * i];
      const float4 theirs = scratch_.peer_sums[i][thread()];
      s[0] += theirs.x, s[1] += theirs.y, s[2] += theirs.z, s[3] += theirs.w;
    }
  }

  // Finishes the outputs, transposes them into rows of C with a 64-byte swizzle, and starts TMA.
  __device__ void store(const PanelSums<Tile>& sums, const typename Tile::Op::Epilogue& epilogue,
                        const Params<typename Tile::Op>& params, const Work& work) const {
    const auto row_of = epilogue.row(0);
    const auto two_outputs = [&](const float* s) {
      float first = s[0], second = s[1];
      epilogue.early(first, second, row_of, row_of);
      return epilogue.pack(epilogue.combine(first, s[2], row_of),
                           epilogue.combine(second, s[3], row_of));
    };
    const int warp = thread() / 32, row = thread() % 16;
    const int column = (warp ^ row / 2 % 4) * 8;
#pragma unroll
    for (int i = 0; i < kFours; i += 2) {
      ptx::stmatrix_x2_trans(ptx::shared_address(&scratch_.output[8 * i + row][column]),
                             two_outputs(&sums[4 * i]), two_outputs(&sums[4 * i + 4]));
    }
    ptx::fence_proxy_async();
    ptx::bar_sync(kFirstPanelBarrier + panel_, kWarpgroupThreads);
    if (thread() == 0) {
      ptx::tma_store(params.c, {work.column + panel_ * kPanelColumns, work.output_row, work.batch},
                     ptx::shared_address(scratch_.output));
      ptx::bulk_commit_group();
    }
  }

 private:
  static constexpr int kFours = Tile::kOutputRows / 8;  // Of sums that a thread finishes.
  static constexpr int kFreeStages = Tile::kStages - 1;

  struct Scratch {
    uint16_t output[Tile::kOutputRows][kPanelColumns];
    float4 peer_sums[Tile::kSplitsK ? kFours : 1][kWarpgroupThreads];
  };
  static_assert(sizeof(Scratch) % 512 == 0, "the 64-byte swizzle repeats every 512 bytes");
  static_assert(ceil_div(Tile::kPanels, kFreeStages) * sizeof(Scratch) <=
                sizeof(typename Tile::Stage));

  // When any consumer finishes, the others may still be reading the last stage, but no earlier
  // one. So the panels spread their scratch space over the rest of the ring.
  __device__ static Scratch& find_scratch(const Params<typename Tile::Op>& params,
                                          typename Tile::Shared& shared, unsigned panel) {
    auto& stage = shared.stages[(params.stages + panel % kFreeStages) % Tile::kStages];
    return reinterpret_cast<Scratch*>(&stage)[panel / kFreeStages];
  }

  __device__ static int thread() { return threadIdx.x % kWarpgroupThreads; }

  const int panel_;
  Scratch& scratch_;
  const uint32_t arrived_;
};

}  // namespace nvfp4::sm90
