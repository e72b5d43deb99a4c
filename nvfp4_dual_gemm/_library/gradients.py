"""The operators have no gradients, and differentiating one raises rather than skip it."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import rules

_library = torch.library.Library("nvfp4_dual_gemm", "FRAGMENT")


def _refuse(operator: str, *_: object) -> Tensor:
    rules.refuse(
        f"{operator} is for inference and has no gradient, but a backward pass reached it. Train "
        "with 16-bit layers there, or detach their input"
    )


# An operator, so that it raises when the backward pass runs and not when torch.compile traces it.
_library.define("_refuse_gradient(str operator, Tensor gradient, SymInt[] shape) -> Tensor")
_library.impl("_refuse_gradient", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake(
    "nvfp4_dual_gemm::_refuse_gradient",
    lambda _, gradient, shape: gradient.new_empty(shape, dtype=torch.float32),
    lib=_library,
)


def are_wanted(arguments: tuple[object, ...]) -> bool:
    """Whether autograd would record a call with these."""
    if torch.is_grad_enabled():
        for argument in arguments:  # A generator would take twice as long.
            if getattr(argument, "requires_grad", False):
                return True
    return False


def refuse_forward_mode(name: str, arguments: tuple[object, ...]) -> None:
    """torch would give the output a zero tangent. Under torch.func, any input may have one."""
    if forward_ad._current_level >= 0 and (
        torch._C._are_functorch_transforms_active()
        or any(
            isinstance(a, Tensor) and forward_ad.unpack_dual(a).tangent is not None
            for a in arguments
        )
    ):
        rules.refuse(
            f"{name} is for inference and has no gradient, but forward-mode differentiation "
            "reached it. Use 16-bit layers there"
        )


def refuse_backward(name: str) -> None:
    """Registers the refusal as the backward pass of our operator `name`."""

    def keep_shapes(ctx: Any, inputs: tuple[object, ...], output: object) -> None:
        ctx.shapes = [getattr(each, "shape", None) for each in inputs]

    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        refuse = torch.ops.nvfp4_dual_gemm._refuse_gradient
        return tuple(
            refuse(name, gradients[-1], shape) if wanted else None
            for wanted, shape in zip(ctx.needs_input_grad, ctx.shapes, strict=False)
        )

    torch.library.register_autograd(
        f"nvfp4_dual_gemm::{name}", backward, setup_context=keep_shapes, lib=_library
    )
