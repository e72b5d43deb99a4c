// Gives torch a GPU. Its tensors say that they are CUDA's, and live in the emulator's memory, which
// is the host's. So each of torch's own operators can run its CPU kernel on the very same bytes.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include "host/device.h"

namespace {

const c10::Device kCpu(c10::kCPU), kGpu(c10::kCUDA, 0);

struct OnlyGpu : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device exchangeDevice(c10::Device) const override { return kGpu; }
  c10::Device getDevice() const override { return kGpu; }
};

// A tensor like `like`, but on `storage` and its device.
at::Tensor over(c10::Storage storage, const at::Tensor& like) {
  const auto key = storage.device() == kGpu ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                      like.storage_offset());
  return tensor;
}

// The same bytes, said to be on another device.
at::Tensor relabel(const at::Tensor& tensor, c10::Device device) {
  auto* owner = new c10::Storage(tensor.storage());
  const auto release = [](void* kept) { delete static_cast<c10::Storage*>(kept); };
  return over({{},
               owner->nbytes(),
               {owner->mutable_data(), owner, release, device},
               c10::GetCPUAllocator(),
               /*resizable=*/device == kCpu},
              tensor);
}

// In memory that kernels may touch. What is not copied there reads as NaN.
at::Tensor upload(const at::Tensor& tensor, bool copies) {
  const size_t bytes = tensor.storage().nbytes();
  void* data = emu::device().allocate("a tensor", bytes, /*alignment=*/512);
  if (copies && bytes) std::memcpy(data, tensor.storage().data(), bytes);
  const auto release = [](void* kept) { emu::device().release(kept); };
  return over({{}, bytes, {data, data, release, kGpu}}, tensor);
}

// Replaces the tensors in an argument or a result, which may be a list.
template <class Change>
c10::IValue changed(const c10::IValue& value, const Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, changed(list.get(i), change));
  return list;
}

void run_on_cpu(const c10::OperatorHandle& op, c10::Stack* stack) {
  std::vector<std::pair<at::Tensor, at::Tensor>> twins;  // As given, and as the kernel sees it.
  const size_t first = stack->size() - op.schema().arguments().size();
  for (size_t i = first; i < stack->size(); ++i) {
    c10::IValue& argument = (*stack)[i];
    if (argument.isDevice()) argument = kCpu;
    argument = changed(argument, [&](const at::Tensor& given) {
      return twins.emplace_back(given, given.is_cuda() ? relabel(given, kCpu) : given).second;
    });
  }
  {
    const at::AutoDispatchBelowADInplaceOrView as_a_kernel;
    op.callBoxed(stack);
  }
  for (const auto& [given, seen] : twins) {
    if (given.sizes() == seen.sizes()) continue;  // An operator may resize its output.
    const bool moved = given.storage().data() != seen.storage().data();
    given.unsafeGetTensorImpl()->shallow_copy_from(
        (moved ? upload(seen, true) : over(given.storage(), seen)).getIntrusivePtr());
  }
  const bool is_empty =
      op.schema().name() == "aten::empty" || op.schema().name() == "aten::empty_strided";
  for (size_t i = first; i < stack->size(); ++i) {
    (*stack)[i] = changed((*stack)[i], [&](const at::Tensor& result) {
      for (const auto& [given, seen] : twins) {
        if (result.is_same(seen)) return given;
      }
      return upload(result, !is_empty);
    });
  }
}

// Those that only rearrange a tensor's sizes need no stand-in. copy_ picks its device by itself.
bool needs_a_gpu(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  if (schema.name() == "aten::copy_") return true;
  const c10::AliasInfo* alias =
      schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return schema.name().rfind("aten::", 0) == 0 && (!alias || alias->isWrite()) &&
         schema.name() != "aten::set_" && op.hasKernelForDispatchKey(c10::DispatchKey::CUDA);
}

}  // namespace

extern "C" __attribute__((visibility("default"))) void emulator_attach_to_torch() {
  struct Quiet : c10::WarningHandler {  // torch would warn of the kernels that these replace.
    void process(const c10::Warning&) override {}
  } quiet;
  const c10::WarningUtils::WarningHandlerGuard no_warnings(&quiet);
  c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, new OnlyGpu);

  auto& kernels =
      *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !needs_a_gpu(*op)) continue;
    kernels.impl(c10::toString(name).c_str(),
                 torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
  }
  auto& own =
      *new torch::Library(torch::Library::DEF, "nvfp4_emulator", std::nullopt, __FILE__, __LINE__);
  own.def("lend", [](const at::Tensor& tensor) { return relabel(tensor, kGpu); });
}
