// Puts an operation behind host/interface.h. No exception passes it.
//
// An operation is a type with these members:
//
//   Call                                       its struct of host/calls.h
//   configs()                                  a list of things that have a name
//   choose(call, gpu, name)                    a Choice
//   workspace_bytes(call, gpu, choice)
//   run(call, gpu, choice, workspace, launch)  calls launch(plan) for each of its launches, in
//   order
#pragma once

#include "core/features.h"
#include "host/dispatch.h"
#include "host/interface.h"
#include "host/launch.h"

namespace nvfp4 {

template <class Action>
const char* message_of(Action action) noexcept {
  thread_local std::string message;
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

template <class Op>
struct Exports {
  using Call = typename Op::Call;

  static void choose(const Call& call, const char* name, Nvfp4Decision& decision) {
    NVFP4_CHECK_CUDA(cudaSetDevice(decision.device));
    require_known(Op::configs(), name);
    const Gpu gpu = current_gpu();
    const Choice choice = Op::choose(call, gpu, name);
    decision = {Op::workspace_bytes(call, gpu, choice),
                decision.device,
                gpu.sms,
                gpu.shared_bytes,
                choice.config,
                choice.variant};
  }

  // In a programmatic dependent launch, a kernel may start while the one before it is still
  // running. Every kernel executes griddepcontrol.wait before it touches a tensor.
  static void run(const Call& call, const Nvfp4Decision& d, void* workspace, cudaStream_t stream) {
    NVFP4_CHECK_CUDA(cudaSetDevice(d.device));
    cudaLaunchConfig_t where{};
    where.stream = stream;
    cudaLaunchAttribute dependent{cudaLaunchAttributeProgrammaticStreamSerialization};
    dependent.val.programmaticStreamSerializationAllowed = 1;
    Op::run(call, {d.sms, d.shared_bytes}, {d.config, d.variant}, workspace, [&](const Plan& plan) {
      enqueue(plan, where, NVFP4_HAS_DEPENDENT_LAUNCH ? &dependent : nullptr);
    });
  }

  static std::string config_names() {
    std::string lines;
    for (const auto& config : Op::configs()) (lines += config.name) += "\n";
    return lines;
  }
};

}  // namespace nvfp4

#define NVFP4_EXPORT(...)                                                                         \
  using Exported = nvfp4::Exports<__VA_ARGS__>;                                                   \
  const char* nvfp4_choose(const void* call, const char* config, Nvfp4Decision* decision) {       \
    return nvfp4::message_of(                                                                     \
        [&] { Exported::choose(*static_cast<const Exported::Call*>(call), config, *decision); }); \
  }                                                                                               \
  const char* nvfp4_run(const void* call, const Nvfp4Decision* decision, void* workspace,         \
                        cudaStream_t stream) {                                                    \
    return nvfp4::message_of([&] {                                                                \
      Exported::run(*static_cast<const Exported::Call*>(call), *decision, workspace, stream);     \
    });                                                                                           \
  }                                                                                               \
  const char* nvfp4_config_names() {                                                              \
    static const std::string names = Exported::config_names();                                    \
    return names.c_str();                                                                         \
  }
