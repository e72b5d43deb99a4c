"""Recognises gated MLPs and experts by what they compute, whatever they are called.

A config does not tell: some models clamp, scale or normalise where their relatives do not. So the
module's own code runs on a grid of gate and up values, and must give what a kernel would.
"""

import copy
import inspect
import logging
from collections.abc import Callable, Sequence
from itertools import permutations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._library import arithmetic
from .._library.linear import NVFP4Linear
from .experts_interface import experts_activation

_HUGE = 2.0**16  # Above any limit.
_VALUES = (-_HUGE, -40, -9, -2.7, -1.3, -0.4, 0.2, 0.8, 1, 2.7, 6, 9, 40, _HUGE)
# How code fails that needs more than a stand-in offers: a weight, other arguments or other shapes.
_MISFITS = AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError

_log = logging.getLogger("nvfp4_dual_gemm")


class Gate(NamedTuple):
    activation: str
    limit: float | None


class MLPForm(NamedTuple):
    inputs: tuple[str, ...]  # The names of gate and up, or of one layer with the gate's rows first.
    down: str
    gate: Gate


def mlp_form(module: nn.Module) -> MLPForm | None:
    """The form of a module that is down(activation(gate(x)) * up(x)) and no more."""
    linears: dict[str, Any] = {
        name: child
        for name, child in module.named_children()
        if isinstance(child, nn.Linear | NVFP4Linear)
    }
    if len(linears) not in (2, 3) or len(inspect.signature(module.forward).parameters) != 1:
        return None
    if any(name.partition(".")[0] not in linears for name in _tensor_names(module)):
        return None
    for *inputs, down in permutations(linears):
        firsts, n = [linears[name] for name in inputs], linears[down].in_features
        fits = all(first.out_features * len(firsts) == 2 * n for first in firsts)
        if fits and (gate := _mlp_gate(module, firsts, linears[down])):
            return MLPForm(tuple(inputs), down, gate)
    return None


def experts_gate(module: Any, device: torch.device) -> Gate | None:
    """That of a module with transformers' interface for experts, if the kernels have it."""
    activate = experts_activation(module)
    if module.has_gate:
        n = module.down_proj.shape[-1]
        return _gate_of(lambda gate, up: activate(torch.cat([gate, up], -1)), n, device)
    up = torch.tensor([_VALUES], dtype=torch.float32, device=device)
    is_relu2 = torch.allclose(activate(up.clone()), arithmetic.squared_relu(up), atol=0)
    return Gate("relu2", None) if is_relu2 else None


def _tensor_names(module: nn.Module) -> list[str]:
    return [name for name, _ in (*module.named_parameters(), *module.named_buffers())]


class _StandIn(nn.Module):
    """Takes a linear layer's place: keeps its input, and returns a given output."""

    def __init__(self, output: Tensor) -> None:
        super().__init__()
        self.output = output
        self.inputs: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        self.inputs.append(x.clone())
        return self.output.clone()


def _mlp_gate(module: nn.Module, firsts: Sequence[Any], down: Any) -> Gate | None:
    device = firsts[0].weight.device

    def input_of_down(gate: Tensor, up: Tensor) -> Tensor | None:
        like_gate: dict[str, Any] = {"dtype": gate.dtype, "device": device}
        x, y = (
            torch.linspace(-end, end, len(gate) * size, **like_gate).view(1, -1, size)
            for end, size in ((_HUGE / 2, firsts[0].in_features), (_HUGE, down.out_features))
        )
        outputs = (gate, up) if len(firsts) == 2 else (torch.cat([gate, up], -1),)
        *before, after = stand_ins = [_StandIn(t) for t in (*(t[None] for t in outputs), y)]
        swaps = {id(old): new for old, new in zip((*firsts, down), stand_ins, strict=True)}
        result = copy.deepcopy(module, swaps).eval()(x.clone())
        called_once = all(len(stand_in.inputs) == 1 for stand_in in stand_ins)
        direct = called_once and all(torch.equal(first.inputs[0], x) for first in before)
        return after.inputs[0][0] if direct and torch.equal(result, y) else None

    return _gate_of(input_of_down, down.in_features, device)


@torch.no_grad()
def _gate_of(
    function: Callable[[Tensor, Tensor], Tensor | None], n: int, device: torch.device
) -> Gate | None:
    """The gate that `function` of two (tokens, n) matrices equals, if there is one."""
    values = torch.tensor(_VALUES, dtype=torch.float32, device=device)
    pairs = torch.cartesian_prod(values, values)
    tokens = len(pairs) // n + 2
    places = torch.arange(tokens * n, device=device).view(tokens, n) % len(pairs)
    gate, up = pairs[places].unbind(-1)
    try:
        with torch.autocast(device.type, enabled=False):
            result = function(gate.clone(), up.clone())
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except _MISFITS as error:
        _log.debug("nvfp4_dual_gemm: a module is not fused, since its probe raised %r", error)
        return None
    if result is None or result.shape != gate.shape:
        return None

    result = result.float()
    saturated, unit = (result[(gate == _HUGE) & (up == value)][0] for value in (_HUGE, 1))
    ratio = float(f"{(saturated / unit).item():.6g}")
    limit = ratio if 0 < ratio < _HUGE / 2 else None
    for activation in ("silu", "gelu_tanh"):
        expected = arithmetic.gated(gate, up, activation, limit)
        # Exact GELU is up to 5e-4 * |up| from the tanh form, and must not pass for it.
        if ((result - expected).abs() <= 1e-5 * (expected.abs() + up.abs())).all():
            return Gate(activation, limit)
    return None
