// Launches, held to the limits that the CUDA documentation gives.
#include "host/device.h"

#include <utility>

#include "isa/decoder.h"

namespace emu {
namespace {

Dim3 to_dim3(dim3 d) { return {d.x, d.y, d.z}; }
std::string shape_text(Dim3 d) { return text("[", d.x, ", ", d.y, ", ", d.z, "]"); }

void check_limits(const Launch& launch, const Kernel& kernel) {
  const Dim3 grid = launch.grid, block = launch.block, cluster = launch.cluster;
  const Function& declared = launch.program.kernel;
  if (!grid.volume() || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535) {
    fault("launch", "the grid must be 1 to [2^31 - 1, 65535, 65535], but is ", shape_text(grid));
  }
  const u64 most_threads = declared.max_threads.x ? declared.max_threads.volume() : 1024;
  if (!block.volume() || block.volume() > most_threads || block.z > 64) {
    fault("launch", "a CTA may have 1 to ", most_threads, " threads, but has ", shape_text(block));
  }
  if (declared.required_threads.x && block != declared.required_threads) {
    fault("launch", "the kernel requires CTAs of ", shape_text(declared.required_threads));
  }
  if (declared.required_cluster.x && cluster != declared.required_cluster) {
    fault("launch", "the kernel requires clusters of ", shape_text(declared.required_cluster));
  }
  const Gpu& gpu = launch.options.gpu;
  const u64 most_ctas = !gpu.has_clusters() ? 1 : kernel.allows_large_clusters ? 16 : 8;
  if (!cluster.volume() || cluster.volume() > most_ctas) {
    fault("launch", "a cluster may have 1 to ", most_ctas, " CTAs, but has ", shape_text(cluster));
  }
  if (grid.x % cluster.x || grid.y % cluster.y || grid.z % cluster.z) {
    fault("launch", "the grid ", shape_text(grid), " is no multiple of the cluster ",
          shape_text(cluster));
  }
  // ptxas lets static shared memory pass the default limit for sm_90a and later.
  const i64 fixed = launch.program.dynamic_shared_base - kSharedBase;
  const i64 limit = kernel.dynamic_shared_limit < 0 ? std::max<i64>(kDefaultSharedBytes - fixed, 0)
                                                    : kernel.dynamic_shared_limit;
  if (launch.dynamic_shared_bytes > limit || fixed + limit > gpu.shared_bytes) {
    fault("launch", launch.dynamic_shared_bytes,
          " bytes of dynamic shared memory are asked for, with a limit of ", limit, " and ", fixed,
          " static bytes, of ", gpu.shared_bytes, " in all");
  }
}

void load_variables(Module& module) {
  for (auto& [name, v] : module.variables) {
    if (v.address || v.space == ".shared") continue;
    u8* data = static_cast<u8*>(
        device().allocate(std::string(name), v.bytes, std::max<u64>(v.alignment, 256)));
    std::memset(data, 0, v.bytes);
    for (size_t i = 0; i < v.initial.size(); ++i) {
      std::memcpy(data + i * v.element_bytes, &v.initial[i], v.element_bytes);
    }
    v.address = reinterpret_cast<u64>(data);
  }
}

}  // namespace

Device& device() {
  static Device& only = *new Device;  // Never destroyed: host code may call in during exit.
  return only;
}

void* Device::allocate(std::string name, u64 bytes, u64 alignment) {
  void* data = std::aligned_alloc(alignment, round_up(bytes + 1, alignment));
  if (!data) fault("host", "cannot allocate ", bytes, " bytes");
  std::memset(data, 0xFF, bytes);  // NaN in every format.
  allocations.push_back({std::move(name), reinterpret_cast<u64>(data), bytes, true, false});
  return data;
}

void Device::release(void* data) {
  if (!data) return;
  const auto found = std::find_if(allocations.begin(), allocations.end(), [&](const Buffer& b) {
    return b.address == reinterpret_cast<u64>(data);
  });
  if (found == allocations.end()) {
    fault("host", "cudaFree is given a pointer that cudaMalloc did not return");
  }
  allocations.erase(found);
  std::free(data);
}

Kernel& Device::kernel(const void* stub) {
  if (!kernels.count(stub)) fault("launch", "the function is not a kernel");
  return kernels.at(stub);
}

void* Device::symbol(const void* shadow) {
  if (!symbols.count(shadow))
    fault("host", "the symbol is not a __device__ or __constant__ variable");
  const auto& [module, name] = symbols.at(shadow);
  load_variables(*module);
  return reinterpret_cast<void*>(module->variables.at(name).address);
}

cudaError_t guarded(const std::function<void()>& body) {
  Session& session = device().session;
  try {
    if (!session.outcome.fault) return body(), cudaSuccess;
  } catch (const Fault& fault) {
    session.outcome.fault = fault;
  }
  return session.last_error = cudaErrorLaunchFailure;
}

Launch describe_launch(const cudaLaunchConfig_t& config, const Program& program) {
  const Session& session = device().session;
  const Dim3 required = program.kernel.required_cluster;
  Launch launch{program,
                session.options,
                session.tensors,
                to_dim3(config.gridDim),
                to_dim3(config.blockDim),
                required.x ? required : Dim3{1, 1, 1},
                u32(std::min<size_t>(config.dynamicSmemBytes, UINT32_MAX)),
                false,
                required.x != 0};
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    const auto& [id, padding, value] = config.attrs[i];
    if (id == cudaLaunchAttributeClusterDimension) {
      launch.cluster = {value.clusterDim.x, value.clusterDim.y, value.clusterDim.z};
      launch.names_cluster = true;
    } else if (id == cudaLaunchAttributeProgrammaticStreamSerialization) {
      launch.may_overlap_earlier_grid =
          value.programmaticStreamSerializationAllowed && session.options.gpu.has_clusters();
    }
  }
  return launch;
}

void launch(const cudaLaunchConfig_t& config, const void* stub, void** arguments) {
  Session& session = device().session;
  const Kernel& kernel = device().kernel(stub);
  load_variables(*kernel.module);
  Program program(*kernel.module, kernel.name);
  decode(program);
  Launch launch = describe_launch(config, program);
  check_limits(launch, kernel);

  launch.buffers.insert(launch.buffers.end(), device().allocations.begin(),
                        device().allocations.end());
  std::string parameters;
  for (const Slot& slot : program.parameters) {
    parameters += text(parameters.empty() ? "" : ", ", json_hex(*arguments, slot.bytes));
    std::memcpy(reinterpret_cast<void*>(slot.address), *arguments++, slot.bytes);
    launch.buffers.push_back({"a kernel parameter", slot.address, slot.bytes, false, false});
  }
  session.launches.push_back(
      text("{\"kernel\": ", json_string(kernel.name), ", \"grid\": ", shape_text(launch.grid),
           ", \"block\": ", shape_text(launch.block), ", \"cluster\": ", shape_text(launch.cluster),
           ", \"shared_bytes\": ", launch.dynamic_shared_bytes, ", \"parameters\": [", parameters,
           "]}"));
  launch.earlier_grid = std::exchange(session.outcome.handover, {});
  run_grid(launch, session.outcome);
}

}  // namespace emu
