#include "machine/special_registers.h"

namespace emu {

std::optional<u64> special_register(const Thread& thread, std::string_view name) {
  const Cta& cta = thread.cta();
  const Launch& launch = thread.cluster().launch;
  const Dim3 shape = launch.cluster;
  const auto in_clusters = [&](Dim3 ctas) {
    return Dim3{ctas.x / shape.x, ctas.y / shape.y, ctas.z / shape.z};
  };
  const std::pair<std::string_view, Dim3> vectors[] = {
      {"%tid", launch.block.point(thread.warp->index * kWarpSize + thread.lane)},
      {"%ntid", launch.block},
      {"%ctaid", cta.id},
      {"%nctaid", launch.grid},
      {"%clusterid", in_clusters(cta.id)},
      {"%nclusterid", in_clusters(launch.grid)},
      {"%cluster_ctaid", shape.point(cta.rank)},
      {"%cluster_nctaid", shape},
  };
  for (const auto& [stem, value] : vectors) {
    if (name.substr(0, name.find('.')) != stem) continue;
    return name.back() == 'x' ? value.x : name.back() == 'y' ? value.y : value.z;
  }
  const u32 below = low_bits(thread.lane), own = 1u << thread.lane;
  const std::pair<std::string_view, u64> scalars[] = {
      {"WARP_SZ", kWarpSize},
      {"%laneid", thread.lane},
      {"%warpid", thread.warp->index},
      {"%nwarpid", 64},
      {"%smid", cta.counts.sm},
      {"%nsmid", launch.options.gpu.sms},
      {"%gridid", 1},
      {"%cluster_ctarank", cta.rank},
      {"%cluster_nctarank", shape.volume()},
      {"%is_explicit_cluster", launch.names_cluster},
      {"%lanemask_eq", own},
      {"%lanemask_lt", below},
      {"%lanemask_le", below | own},
      {"%lanemask_gt", ~(below | own)},
      {"%lanemask_ge", ~below},
      {"%dynamic_smem_size", launch.dynamic_shared_bytes},
      {"%total_smem_size", cta.shared.size() - kSharedBase},
  };
  for (const auto& [known, value] : scalars) {
    if (name == known) return value;
  }
  return std::nullopt;
}

}  // namespace emu
