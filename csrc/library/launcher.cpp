// The CUDA side of the operators that nvfp4_dual_gemm/_library/operators.py defines.
//
// Each runs on the current stream of its tensors' device and never waits for it. Loading this
// library registers them, so a call goes from torch's dispatcher to here without entering Python.
#include <ATen/core/Tensor.h>
#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include "core/launch.h"
#include "core/torch_view.h"
#include "library/arguments.h"
#include "library/quantize.h"

namespace nvfp4 {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// A programmatic dependent launch: the kernel may start while the one before it is still running.
// Every kernel here executes griddepcontrol.wait before it touches a tensor.
void launch(const Plan& plan) {
  cudaLaunchConfig_t config{};
  config.stream = c10::cuda::getCurrentCUDAStream();
  cudaLaunchAttribute dependent{};
  dependent.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  dependent.val.programmaticStreamSerializationAllowed = 1;
  enqueue(plan, config, &dependent);
}

// Straight from the caching allocator, which saves a second trip through the dispatcher.
Tensor empty(at::IntArrayRef shape, at::ScalarType dtype, at::Device device) {
  return at::detail::empty_cuda(shape, dtype, device, std::nullopt);
}

std::optional<TensorView> view_if_given(const OptionalTensor& tensor) {
  return tensor ? std::optional(view_of(*tensor)) : std::nullopt;
}

Tensor run_dual_gemm(const Tensor& a, const Tensor& b1, const Tensor& b2, const Tensor& sfa,
                     const Tensor& sfb1, const Tensor& sfb2, const OptionalTensor& alpha1,
                     const OptionalTensor& alpha2, double value1, double value2,
                     at::ScalarType out_dtype, const Tensor* out) {
  const TensorView operands[] = {view_of(a),   view_of(b1),   view_of(b2),
                                 view_of(sfa), view_of(sfb1), view_of(sfb2)};
  Operation problem{checks::checked_operands(operands)};
  const std::optional<TensorView> factor1 = view_if_given(alpha1), factor2 = view_if_given(alpha2);
  problem.alpha1 = checks::checked_factor("alpha1", factor1, value1, "a", *operands);
  problem.alpha2 = checks::checked_factor("alpha2", factor2, value2, "a", *operands);
  const char* dtype = dtype_name(out_dtype);
  require(out_dtype == at::kHalf || out_dtype == at::kBFloat16,
          "out_dtype must be float16 or bfloat16, but is ", dtype);
  if (out) {
    const TensorView view = view_of(*out);
    checks::require_output(view, dtype, problem, operands);
    if (factor1) checks::require_apart("out", view, "alpha1", *factor1);
    if (factor2) checks::require_apart("out", view, "alpha2", *factor2);
  }

  const c10::cuda::CUDAGuard guard(a.device());
  Tensor c = out ? *out : empty({problem.m, problem.n}, out_dtype, a.device());
  problem.c = c.data_ptr();
  problem.output_type = out_dtype == at::kHalf ? OutputType::kFloat16 : OutputType::kBfloat16;
  Plan plan;
  nvfp4_plan(problem, "", plan);
  launch(plan);
  return c;
}

Tensor dual_gemm(const Tensor& a, const Tensor& b1, const Tensor& b2, const Tensor& sfa,
                 const Tensor& sfb1, const Tensor& sfb2, const OptionalTensor& alpha1,
                 const OptionalTensor& alpha2, double value1, double value2,
                 at::ScalarType out_dtype) {
  return run_dual_gemm(a, b1, b2, sfa, sfb1, sfb2, alpha1, alpha2, value1, value2, out_dtype,
                       nullptr);
}

void dual_gemm_out(const Tensor& a, const Tensor& b1, const Tensor& b2, const Tensor& sfa,
                   const Tensor& sfb1, const Tensor& sfb2, const OptionalTensor& alpha1,
                   const OptionalTensor& alpha2, double value1, double value2,
                   at::ScalarType out_dtype, const Tensor& out) {
  run_dual_gemm(a, b1, b2, sfa, sfb1, sfb2, alpha1, alpha2, value1, value2, out_dtype, &out);
  // As after any in-place operator, autograd must not trust a copy of `out` that it saved.
  if (!out.is_inference()) out.unsafeGetTensorImpl()->bump_version();
}

// x itself if the kernels can read its rows in 16-byte vectors, or else a dense copy.
Tensor readable(const Tensor& x) {
  checks::require_activations(view_of(x));
  const bool aligned = reinterpret_cast<uintptr_t>(x.data_ptr()) % checks::kAlignmentBytes == 0 &&
                       x.stride(0) * x.element_size() % checks::kAlignmentBytes == 0;
  return aligned && x.stride(1) == 1 ? x : x.clone(at::MemoryFormat::Contiguous);
}

Activations activations(const Tensor& x) {
  return {x.data_ptr(), x.stride(0) * x.element_size(), static_cast<int>(x.size(0)),
          static_cast<int>(x.size(1)), x.scalar_type() == at::kBFloat16};
}

std::tuple<Tensor, Tensor> quantize(const Tensor& given, const OptionalTensor& global_scale,
                                    double value) {
  const Tensor x = readable(given);
  const Factor factor =
      checks::checked_factor("global_scale", view_if_given(global_scale), value, "x", view_of(x));
  const c10::cuda::CUDAGuard guard(x.device());
  Tensor codes = empty({x.size(0), x.size(1) / 2}, at::kByte, x.device());
  Tensor scales = empty(blocked_scale_bytes(x.size(0), x.size(1)), at::kFloat8_e4m3fn, x.device());
  launch(plan_quantize(activations(x), factor, codes.data_ptr(), scales.data_ptr()));
  return {std::move(codes), std::move(scales)};
}

Tensor dynamic_scale(const Tensor& given) {
  const Tensor x = readable(given);
  const c10::cuda::CUDAGuard guard(x.device());
  Tensor scale = empty({}, at::kFloat, x.device());
  float* address = scale.data_ptr<float>();
  NVFP4_CHECK_CUDA(cudaMemsetAsync(address, 0, sizeof(float), c10::cuda::getCurrentCUDAStream()));
  launch(plan_dynamic_scale(activations(x), address));
  return scale;
}

}  // namespace
}  // namespace nvfp4

TORCH_LIBRARY_IMPL(nvfp4_dual_gemm, CUDA, library) {
  library.impl("dual_gemm", nvfp4::dual_gemm);
  library.impl("dual_gemm_out", nvfp4::dual_gemm_out);
  library.impl("quantize", nvfp4::quantize);
  library.impl("_dynamic_scale", nvfp4::dynamic_scale);
}
