"""The registered torch operators. A schema never changes, since exported programs hold it.

A schema has no union of tensor and float, so each factor is an optional tensor times a number.
"""

import re
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import cpu, gradients, rules
from .layout import GROUP, blocked_size

Function = Callable[..., Any]

_library = torch.library.Library("nvfp4_dual_gemm", "DEF")


def _native() -> ModuleType:
    """Imported late, since it imports the builder, whose own import of torch may have led here."""
    return import_module(".native", __package__)


_library.define("_unit(str unit, ScalarType activations, Device device) -> str")
_library.impl("_unit", lambda *given: _native().unit_for(*given), "CompositeExplicitAutograd")


def _define(schema: str, fake: Function, anywhere: Function) -> Any:
    """`anywhere` runs on every device that has no implementation of its own."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.nvfp4_dual_gemm, name).default
    _library.impl(name, anywhere, "CompositeExplicitAutograd")
    if name.endswith("_out"):
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    else:
        gradients.refuse_backward(name)
    torch.library.register_fake(operator, fake, lib=_library)
    return operator


def _define_kernel(schema: str, fake: Function, on_cpu: Function) -> Any:
    """An operator that csrc/library/launcher.cpp implements for CUDA, once that is loaded."""
    name = schema.partition("(")[0]

    def first_call(*arguments: Any) -> Any:
        names = re.findall(r"(\w+)(?:=0)?(?=, |\) ->)", schema)[: len(arguments)]
        tensors = {n: t for n, t in zip(names, arguments, strict=True) if isinstance(t, Tensor)}
        for argument, t in tensors.items():
            rules.require_dense(argument, t)
            if t.device.type not in ("cpu", "cuda") or t.is_quantized:
                rules.refuse(f"{argument} must be a CPU or CUDA tensor, but is a {t.type()}")
        _native().load_launcher(name, tensors)
        return operator(*arguments)

    operator = _define(schema, fake, first_call)
    _library.impl(name, torch.no_grad()(on_cpu), "CPU")
    return operator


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


def _define_product(name: str, arguments: str, on_cpu: Function) -> tuple[Any, Any]:
    return (
        _define_kernel(f"{name}({arguments}) -> Tensor", _fake_product, on_cpu),
        _define_kernel(f"{name}_out({arguments}, Tensor(a!) out) -> ()", _fake_nothing, on_cpu),
    )


# With no sfa, a is 16-bit. Each row's sums are also multiplied by its entry in row_factors.
gated_gemm, gated_gemm_out = _define_product(
    "gated_gemm",
    "Tensor a, Tensor b1, Tensor b2, Tensor? sfa, Tensor sfb1, Tensor sfb2, "
    "Tensor? alpha1, Tensor? alpha2, float value1, float value2, Tensor? row_factors, "
    "str activation, float? limit, ScalarType out_dtype",
    cpu.gated_gemm,
)
gemm, gemm_out = _define_product(
    "gemm",
    "Tensor a, Tensor b, Tensor? sfa, Tensor sfb, Tensor? alpha, float value, "
    "Tensor? row_factors, Tensor? bias, ScalarType out_dtype",
    cpu.gemm,
)
# The weights are those of the experts whose ids start at first_expert, out of all_experts on all
# ranks, where 0 means no others. Without a gate, the activation is relu2.
experts = _define_kernel(
    "experts(Tensor x, Tensor expert_ids, Tensor weights, "
    "Tensor? gate, Tensor? gate_scales, Tensor? gate_factors, "
    "Tensor up, Tensor up_scales, Tensor up_factors, "
    "Tensor down, Tensor down_scales, Tensor down_factors, "
    "int first_expert, str activation, float? limit, int all_experts=0) -> Tensor",
    lambda x, *_: x.new_empty(x.shape),
    cpu.experts,
)
quantize = _define_kernel(
    "quantize(Tensor x, Tensor? global_scale, float value) -> (Tensor, Tensor)",
    _fake_quantize,
    cpu.quantize,
)
# Returns codes, scales and row_factors. A row's factor is the larger of the fixed ones if that is
# positive, and otherwise comes from the row. Block scales go down to 2^-9.
quantize_tokens = _define_kernel(
    "quantize_tokens(Tensor x, Tensor? fixed1, Tensor? fixed2) -> (Tensor, Tensor, Tensor)",
    lambda x, *_: (*_fake_quantize(x), x.new_empty(x.shape[0], dtype=torch.float32)),
    cpu.quantize_tokens,
)
