"""The registered torch operators. A schema never changes, since exported programs hold it.

A schema has no union of tensor and float, so each factor is an optional tensor times a number.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.overrides import has_torch_function_unary

from . import cpu, gpu, gradients, rules
from .layout import GROUP, blocked_size

Function = Callable[..., Any]

_library = torch.library.Library("nvfp4_dual_gemm", "DEF")


def _define(schema: str, fake: Function) -> Function:
    """The operator that cpu.py and kernels.py implement under its name, less any "_out"."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.nvfp4_dual_gemm, name).default
    on_cpu, on_gpu = (getattr(owner, name.removesuffix("_out")) for owner in (cpu, gpu.KERNELS))
    direct, fills = on_gpu, name.endswith("_out")
    if fills:
        on_cpu, on_gpu = _returning_nothing(on_cpu), _returning_nothing(on_gpu)
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    else:
        gradients.refuse_backward(name)

    def tensors(arguments: tuple[Any, ...]) -> dict[str, Tensor]:
        named = zip(operator._schema.arguments, arguments, strict=False)
        return {argument.name: t for argument, t in named if isinstance(t, Tensor)}

    def without_values(*arguments: Any) -> Any:
        """torch comes here if any tensor is on the meta device, though the output may be real."""
        given = tensors(arguments)
        meta = [argument for argument, t in given.items() if t.is_meta]
        if 0 < len(meta) < len(given):
            rules.refuse(f"{meta[0]} must be on the other tensors' device, but is on meta")
        return fake(*arguments)

    def anywhere_else(*arguments: Any) -> None:
        for argument, t in tensors(arguments).items():
            rules.require_dense(argument, t)
            if t.device.type not in ("cpu", "cuda") or t.is_quantized:
                rules.refuse(f"{argument} must be a CPU or CUDA tensor, but is a {t.type()}")
        rules.refuse(f"{name} must be given plain CPU or CUDA tensors")

    _library.impl(name, anywhere_else, "CompositeExplicitAutograd")
    _library.impl(name, torch.no_grad()(on_cpu), "CPU")
    _library.impl(name, on_gpu, "CUDA")
    torch.library.register_fake(operator, without_values, lib=_library)

    def call(*arguments: Any) -> Any:
        # Unless something would trace, transform, intercept or record a call on a GPU, the
        # dispatcher could only hand it to kernels.py, and would double the host's time.
        if (
            not is_compiling()
            and type(first := arguments[0]) is Tensor
            and first.is_cuda
            and not has_torch_function_unary(first)
            and not _len_torch_dispatch_stack()
            and not _is_tracing()
            and not _are_functorch_transforms_active()
            and forward_ad._current_level < 0
            and (fills or not gradients.are_wanted(arguments))
        ):
            try:
                return direct(*arguments)
            except (AttributeError, KeyError, TypeError):
                pass  # An argument has another type, which the dispatcher will convert or name.
        gradients.refuse_forward_mode(name, arguments)
        return operator(*arguments)

    return call


def _returning_nothing(function: Function) -> Function:
    def wrapper(*arguments: Any) -> None:
        function(*arguments)

    return wrapper


def _fake_product(a: Tensor, b: Tensor, *others: Any) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[0]), dtype=others[-1])


def _fake_nothing(*_: Any) -> None:
    return None


def _fake_quantize(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows, k = x.shape
    return (
        x.new_empty((rows, k // 2), dtype=torch.uint8),
        x.new_empty(blocked_size(rows, k // GROUP), dtype=torch.float8_e4m3fn),
    )


def _fake_quantize_tokens(x: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return *_fake_quantize(x), x.new_empty(x.shape[0], dtype=torch.float32)


def _define_product(name: str, arguments: str) -> tuple[Function, Function, Function]:
    return (
        _define(f"{name}({arguments}) -> Tensor", _fake_product),
        _define(f"{name}_out({arguments}, Tensor(a!) out) -> ()", _fake_nothing),
        _define(f"fp8_{name}({arguments}) -> Tensor", _fake_product),
    )


# An operator whose name begins with fp8_ may round its 16-bit tokens and weights as fp8.py does.
# With no sfa, a is 16-bit. Each row's sums are also multiplied by its entry in row_factors.
_GATED = (
    "Tensor a, Tensor b1, Tensor b2, Tensor? sfa, Tensor sfb1, Tensor sfb2, "
    "Tensor? alpha1, Tensor? alpha2, float value1, float value2, Tensor? row_factors, "
    "str activation, float? limit, ScalarType out_dtype"
)
gated_gemm, gated_gemm_out, fp8_gated_gemm = _define_product("gated_gemm", _GATED)
gemm, gemm_out, fp8_gemm = _define_product(
    "gemm",
    "Tensor a, Tensor b, Tensor? sfa, Tensor sfb, Tensor? alpha, float value, "
    "Tensor? row_factors, Tensor? bias, ScalarType out_dtype",
)
# The weights are those of the experts whose ids start at first_expert, out of all_experts on all
# ranks, where 0 means no others. Without a gate, the activation is relu2.
_EXPERTS = (
    "(Tensor x, Tensor expert_ids, Tensor weights, "
    "Tensor? gate, Tensor? gate_scales, Tensor? gate_factors, "
    "Tensor up, Tensor up_scales, Tensor up_factors, "
    "Tensor down, Tensor down_scales, Tensor down_factors, "
    "int first_expert, str activation, float? limit, int all_experts=0) -> Tensor"
)
experts = _define(f"experts{_EXPERTS}", lambda x, *_: x.new_empty(x.shape))
fp8_experts = _define(f"fp8_experts{_EXPERTS}", lambda x, *_: x.new_empty(x.shape))
quantize = _define(
    "quantize(Tensor x, Tensor? global_scale, float value) -> (Tensor, Tensor)",
    _fake_quantize,
)
# Returns codes, scales and row_factors. A row's factor is the larger of the fixed ones if that is
# positive, and otherwise comes from the row. Block scales go down to 2^-9.
quantize_tokens = _define(
    "quantize_tokens(Tensor x, Tensor? fixed1, Tensor? fixed2) -> (Tensor, Tensor, Tensor)",
    _fake_quantize_tokens,
)
# The bytes of quantize_tokens(gated_gemm(...), next_factor, None), for an NVFP4 a and an N that is
# a multiple of 64. On a B200 it is one launch, whose scales are NaN unless the factor is positive.
quantized_gated_gemm = _define(
    f"quantized_gated_gemm({_GATED}, Tensor next_factor) -> (Tensor, Tensor, Tensor)",
    lambda *arguments: _fake_quantize_tokens(_fake_product(*arguments[:-1])),
)
# As experts, but the input of each product is rounded as by quantize_tokens, with that expert's
# entries in the last three for its fixed factors.
quantized_experts = _define(
    "quantized_experts"
    + _EXPERTS.replace("=0", ", Tensor? gate_input, Tensor up_input, Tensor down_input"),
    lambda x, *_: x.new_empty(x.shape),
)
