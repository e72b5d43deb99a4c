"""The registered torch operators, and the functions through which users call them.

A schema has no union of tensor and float, so each factor is an optional tensor times a number.
"""

import functools
import math
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import _build
from . import cpu
from .layout import GROUP, blocked_size

Factor = Tensor | float | None

_library = torch.library.Library("nvfp4_dual_gemm", "DEF")
_loading = threading.Lock()


def build(target: str) -> Path:
    return _build.build(
        "library/launcher.cpp",
        ("library/dual_gemm.cu", "library/quantize.cu"),
        target,
        ["NVFP4_ACTIVATIONS=Nvfp4"],
    )


@functools.cache
def _load(device: torch.device) -> None:
    torch.ops.load_library(str(build(_build.target(device))))


def _define(schema: str, on_cpu: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.nvfp4_dual_gemm, name).default

    def first_call(*arguments: Any) -> Any:
        """Runs where no backend has a kernel. For CUDA, the library it loads registers one."""
        devices = [argument.device for argument in arguments if isinstance(argument, Tensor)]
        if other := next((d for d in devices if d.type not in ("cpu", "cuda")), None):
            raise RuntimeError(f"nvfp4_dual_gemm: {name} takes CPU or CUDA tensors, not {other}")
        with _loading:
            _load(next(device for device in devices if device.type == "cuda"))
        return operator(*arguments)

    _library.impl(name, on_cpu, "CPU")
    _library.impl(name, first_call, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # There are no gradients.
    torch.library.register_fake(operator, fake, lib=_library)
    return operator


def _fake_dual_gemm(a: Tensor, b1: Tensor, *others: Any) -> Tensor:
    return a.new_empty((a.shape[0], b1.shape[0]), dtype=others[-1])


def _fake_quantize(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows, k = x.shape
    return (
        x.new_empty((rows, k // 2), dtype=torch.uint8),
        x.new_empty(blocked_size(rows, k // GROUP), dtype=torch.float8_e4m3fn),
    )


_GEMM_ARGUMENTS = (
    "Tensor a, Tensor b1, Tensor b2, Tensor sfa, Tensor sfb1, Tensor sfb2, "
    "Tensor? alpha1, Tensor? alpha2, float value1, float value2, ScalarType out_dtype"
)
_dual_gemm = _define(f"dual_gemm({_GEMM_ARGUMENTS}) -> Tensor", cpu.dual_gemm, _fake_dual_gemm)
_dual_gemm_out = _define(
    f"dual_gemm_out({_GEMM_ARGUMENTS}, Tensor(a!) out) -> ()", cpu.dual_gemm_out, lambda *_: None
)
_quantize = _define(
    "quantize(Tensor x, Tensor? global_scale, float value) -> (Tensor, Tensor)",
    cpu.quantize,
    _fake_quantize,
)
dynamic_scale = _define(
    "_dynamic_scale(Tensor x) -> Tensor",
    cpu.dynamic_scale,
    lambda x: x.new_empty((), dtype=torch.float32),
)


def _split(name: str, factor: Factor) -> tuple[Tensor | None, float]:
    if factor is None or isinstance(factor, Tensor):
        return factor, 1.0
    if not isinstance(factor, int | float):
        raise TypeError(f"nvfp4_dual_gemm: {name} must be a tensor or a float, but is {factor!r}")
    return None, factor


def dual_gemm(
    a: Tensor,
    b1: Tensor,
    b2: Tensor,
    sfa: Tensor,
    sfb1: Tensor,
    sfb2: Tensor,
    *,
    alpha1: Factor = None,
    alpha2: Factor = None,
    out_dtype: torch.dtype = torch.float16,
    out: Tensor | None = None,
) -> Tensor:
    """Returns silu(alpha1 * A @ B1.T) * (alpha2 * A @ B2.T), summed in fp32, as (M, N).

    Args:
        a: (M, K/2) packed E2M1 codes, as float4_e2m1fn_x2 or uint8. K is a multiple of 64.
        b1, b2: (N, K/2) likewise: the gate and the up weights. N is a multiple of 8.
        sfa, sfb1, sfb2: their E4M3 scales, blocked as `to_blocked` and `quantize` return them.
        alpha1, alpha2: floats, or fp32 tensors of one element on the operands' device. None is 1.
        out_dtype: float16 or bfloat16.
        out: a contiguous (M, N) tensor of `out_dtype`, to fill and return.
    """
    tensor1, value1 = _split("alpha1", alpha1)
    tensor2, value2 = _split("alpha2", alpha2)
    arguments = a, b1, b2, sfa, sfb1, sfb2, tensor1, tensor2, value1, value2, out_dtype
    if out is None:
        result: Tensor = _dual_gemm(*arguments)
        return result
    _dual_gemm_out(*arguments, out)
    return out


def quantize(x: Tensor, global_scale: Factor = None) -> tuple[Tensor, Tensor]:
    """Returns (codes, scales), such that x is close to code * scale * global_scale.

    Args:
        x: (rows, K) in fp16 or bf16. K is a multiple of 16.
        global_scale: a positive float, or an fp32 tensor of one element on x's device. None is 1.
            `x.abs().max() / (6 * 448)` uses the whole range of the scales.

    Returns:
        (rows, K/2) packed codes as uint8, and flat, blocked scales as float8_e4m3fn.
    """
    tensor, value = _split("global_scale", global_scale)
    if not 0 < value < math.inf:
        raise RuntimeError(
            f"nvfp4_dual_gemm: global_scale must be positive and finite, but is {value}"
        )
    result: tuple[Tensor, Tensor] = _quantize(x, tensor, value)
    return result
