// The CUDA side of the operators that nvfp4_dual_gemm/_library/registry.py defines.
//
// Each runs on the current stream of its tensors' device and never waits for it. Loading this
// library registers them, so a call goes from torch's dispatcher to here without entering Python.
// Only the quantise kernels are linked in. Each other operation is a unit that is built at first
// use.
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <dlfcn.h>
#include <torch/library.h>

#include <atomic>

#include "core/launch.h"
#include "core/torch_view.h"
#include "library/arguments.h"
#include "library/expert_arguments.h"

namespace nvfp4 {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// A function that a unit exports, for each format of activations.
template <class Function>
class Export {
 public:
  constexpr Export(const char* unit, const char* name) : unit_(unit), name_(name) {}

  // Threads that race here get the same address, and hold no lock while Python builds.
  Function* for_activations(const Tensor& a) {
    const at::ScalarType dtype = a.scalar_type();
    auto& address = addresses_[dtype == at::kHalf ? 0 : dtype == at::kBFloat16 ? 1 : 2];
    if (!address) address = load(a);
    return address;
  }

 private:
  Function* load(const Tensor& a) const {
    torch::jit::Stack stack{unit_, a.scalar_type(), a.device()};
    c10::Dispatcher::singleton().findSchemaOrThrow("nvfp4_dual_gemm::_unit", "").callBoxed(stack);
    const std::string& path = stack[0].toStringRef();
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    void* function = library ? dlsym(library, name_) : nullptr;
    if (!function) fail("cannot load ", name_, " from ", path, ": ", dlerror());
    return reinterpret_cast<Function*>(function);
  }

  const char *unit_, *name_;
  std::atomic<Function*> addresses_[3] = {};
};

// Straight from the caching allocator, which saves a second trip through the dispatcher.
Tensor empty(at::IntArrayRef shape, at::ScalarType dtype, at::Device device) {
  return at::detail::empty_cuda(shape, dtype, device, std::nullopt);
}

// In a programmatic dependent launch, a kernel may start while the one before it is still running.
// Every kernel executes griddepcontrol.wait before it touches a tensor, if its target has that.
void launch(Plan& plan, at::Device device) {
  Tensor workspace;  // Once it is freed, torch reuses it only behind this launch.
  if (plan.workspace_bytes) {
    workspace = empty(static_cast<int64_t>(plan.workspace_bytes), at::kByte, device);
    plan.set_workspace(workspace.data_ptr());
  }
  cudaLaunchConfig_t config{};
  config.stream = c10::cuda::getCurrentCUDAStream();
  cudaLaunchAttribute dependent{cudaLaunchAttributeProgrammaticStreamSerialization};
  dependent.val.programmaticStreamSerializationAllowed = 1;
  enqueue(plan, config, NVFP4_DEPENDENT_LAUNCH ? &dependent : nullptr);
}

checks::OptionalView view_if_given(const OptionalTensor& tensor) {
  return tensor ? std::optional(view_of(*tensor)) : std::nullopt;
}

// A dense copy of a 16-bit matrix whose rows the kernels cannot load. Anything else is unchanged.
Tensor readable(const Tensor& x) {
  const bool is_matrix = x.is_cuda() && x.dim() == 2 && x.element_size() == 2;
  if (!is_matrix || checks::has_readable_rows(view_of(x))) return x;
  return x.clone(at::MemoryFormat::Contiguous);
}

using Planner = Export<decltype(nvfp4_plan)>;

Tensor run_product(Planner& planner, Operation op, const Tensor& a, at::ScalarType out_dtype,
                   const OptionalTensor& out, const OptionalTensor& bias = {}) {
  const c10::cuda::CUDAGuard guard(a.device());
  Tensor c = out ? *out : empty({op.m, op.n}, out_dtype, a.device());
  if (op.k == 0 && bias) return c.copy_(*bias);
  op.c = c.data_ptr();
  Plan plan;
  planner.for_activations(a)(op, "", plan);
  launch(plan, a.device());
  // As after any in-place operator, autograd must not trust a copy of `out` that it saved.
  if (out && !out->is_inference()) out->unsafeGetTensorImpl()->bump_version();
  return c;
}

// With a last tensor to fill, these two are the operators whose names end in _out.
template <class... Out>
auto gated_gemm(const Tensor& given, const Tensor& b1, const Tensor& b2, const OptionalTensor& sfa,
                const Tensor& sfb1, const Tensor& sfb2, const OptionalTensor& alpha1,
                const OptionalTensor& alpha2, double value1, double value2,
                const OptionalTensor& row_factors, std::string_view activation,
                std::optional<double> limit, at::ScalarType out_dtype, const Out&... filled) {
  static Planner planner("dual_gemm", "nvfp4_plan");
  const Tensor a = readable(given);
  const OptionalTensor out{filled...};
  const Operation op =
      checks::checked_product({view_of(a),
                               view_if_given(sfa),
                               {view_of(b1), view_of(sfb1), view_if_given(alpha1), value1},
                               {{view_of(b2), view_of(sfb2), view_if_given(alpha2), value2}},
                               view_if_given(row_factors),
                               std::nullopt,
                               view_if_given(out),
                               dtype_name(out_dtype),
                               activation,
                               limit});
  Tensor c = run_product(planner, op, a, out_dtype, out);
  if constexpr (sizeof...(Out) == 0) return c;
}

template <class... Out>
auto gemm(const Tensor& given, const Tensor& b, const OptionalTensor& sfa, const Tensor& sfb,
          const OptionalTensor& alpha, double value, const OptionalTensor& row_factors,
          const OptionalTensor& bias, at::ScalarType out_dtype, const Out&... filled) {
  static Planner planner("gemm", "nvfp4_plan");
  const Tensor a = readable(given);
  const OptionalTensor out{filled...};
  const Operation op =
      checks::checked_product({view_of(a),
                               view_if_given(sfa),
                               {view_of(b), view_of(sfb), view_if_given(alpha), value},
                               std::nullopt,
                               view_if_given(row_factors),
                               view_if_given(bias),
                               view_if_given(out),
                               dtype_name(out_dtype)});
  Tensor c = run_product(planner, op, a, out_dtype, out, bias);
  if constexpr (sizeof...(Out) == 0) return c;
}

Tensor experts(const Tensor& given, const Tensor& given_ids, const Tensor& given_weights,
               const Tensor& gate, const Tensor& gate_scales, const Tensor& gate_factors,
               const Tensor& up, const Tensor& up_scales, const Tensor& up_factors,
               const Tensor& down, const Tensor& down_scales, const Tensor& down_factors,
               int64_t first_expert, std::string_view activation, std::optional<double> limit) {
  static Export<decltype(nvfp4_experts_workspace)> measure("experts", "nvfp4_experts_workspace");
  static Export<decltype(nvfp4_plan_experts)> planner("experts", "nvfp4_plan_experts");
  const Tensor x = readable(given), ids = given_ids.contiguous();
  const Tensor weights = given_weights.contiguous();
  ExpertLayer layer =
      checks::checked_experts({view_of(x),
                               view_of(ids),
                               view_of(weights),
                               {view_of(gate), view_of(gate_scales), view_of(gate_factors)},
                               {view_of(up), view_of(up_scales), view_of(up_factors)},
                               {view_of(down), view_of(down_scales), view_of(down_factors)},
                               first_expert,
                               activation,
                               limit});

  const c10::cuda::CUDAGuard guard(x.device());
  Tensor out = empty(x.sizes(), x.scalar_type(), x.device());
  if (std::min({layer.tokens, layer.top, layer.experts, layer.k, layer.n}) == 0) return out.zero_();
  layer.out = out.data_ptr();
  const Tensor workspace = empty(measure.for_activations(x)(layer), at::kByte, x.device());
  ExpertPlans plans;
  planner.for_activations(x)(layer, workspace.data_ptr(), "", plans);
  for (Plan& plan : plans) launch(plan, x.device());
  return out;
}

std::pair<Tensor, Tensor> empty_codes_and_scales(const Activations& x, at::Device device) {
  return {empty({x.rows, x.k / 2}, at::kByte, device),
          empty(blocked_scale_bytes(x.rows, x.k), at::kFloat8_e4m3fn, device)};
}

std::tuple<Tensor, Tensor> quantize(const Tensor& given, const OptionalTensor& global_scale,
                                    double value) {
  const Tensor x = readable(given);
  const TensorView view = view_of(x);
  const Activations rows = checks::checked_tokens(view);
  const Factor factor =
      checks::checked_factor("global_scale", view_if_given(global_scale), value, "x", view);

  const c10::cuda::CUDAGuard guard(x.device());
  auto [codes, scales] = empty_codes_and_scales(rows, x.device());
  Plan plan = plan_quantize(rows, factor, codes.data_ptr(), scales.data_ptr());
  launch(plan, x.device());
  return {std::move(codes), std::move(scales)};
}

std::tuple<Tensor, Tensor, Tensor> quantize_tokens(const Tensor& given,
                                                   const OptionalTensor& fixed1,
                                                   const OptionalTensor& fixed2) {
  const Tensor x = readable(given);
  const TensorView view = view_of(x);
  const Activations rows = checks::checked_tokens(view);
  const Factor first = checks::checked_factor("fixed1", view_if_given(fixed1), 1, "x", view);
  const Factor second = checks::checked_factor("fixed2", view_if_given(fixed2), 1, "x", view);

  const c10::cuda::CUDAGuard guard(x.device());
  auto [codes, scales] = empty_codes_and_scales(rows, x.device());
  Tensor factors = empty(rows.rows, at::kFloat, x.device());
  Plan plan = plan_quantize_tokens(rows, first.on_device, second.on_device, codes.data_ptr(),
                                   scales.data_ptr(), factors.data_ptr<float>());
  launch(plan, x.device());
  return {std::move(codes), std::move(scales), std::move(factors)};
}

}  // namespace

TORCH_LIBRARY_IMPL(nvfp4_dual_gemm, CUDA, library) {
  library.impl("gated_gemm", &gated_gemm<>);
  library.impl("gated_gemm_out", &gated_gemm<Tensor>);
  library.impl("gemm", &gemm<>);
  library.impl("gemm_out", &gemm<Tensor>);
  library.impl("experts", &experts);
  library.impl("quantize", &quantize);
  library.impl("quantize_tokens", &quantize_tokens);
}

}  // namespace nvfp4
