"""Recognises gated MLPs and experts by what they compute, whatever they are called.

A config does not tell: some models clamp, scale or normalise where their relatives do not. So the
module's own code runs on a grid of gate and up values, and must give what a kernel would.
"""

import copy
import dis
import inspect
from collections.abc import Callable, Sequence
from functools import cache
from itertools import permutations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._library import arithmetic
from .._library.linear import NVFP4Linear

_HUGE = 2.0**16  # Above any limit.
_VALUES = (-_HUGE, -40, -9, -2.7, -1.3, -0.4, 0.2, 0.8, 1, 2.7, 6, 9, 40, _HUGE)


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


def is_only_called(model: nn.Module, name: str) -> bool:
    """Whether a linear layer can be replaced: it is a plain one, and nothing reads its weight.

    Some models multiply by a layer's weight themselves, or cast its input to the weight's dtype.
    """
    parent, _, child = name.rpartition(".")
    is_plain = type(model.get_submodule(name)).forward is nn.Linear.forward
    caller: Any = type(model.get_submodule(parent))
    return is_plain and child not in _weights_read(caller)


@cache
def _weights_read(kind: Any) -> set[str]:
    """Each NAME for which one of a class's forward methods has `.NAME.weight`."""
    children = set()
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        if "forward" in name:
            names = [step.argval for step in dis.get_instructions(inspect.unwrap(method))]
            for child, weight, detail in zip(names, names[1:], names[2:], strict=False):
                if weight == "weight" and detail != "device":
                    children.add(child)
    return children


def is_experts(module: nn.Module) -> bool:
    """Whether it follows transformers' interface for experts, in any of its variants."""
    return hasattr(module, "_apply_gate") and hasattr(module, "has_gate")


def has_plain_experts(module: Any) -> bool:
    """Whether its only state is two stacks of (outputs, inputs) matrices, any gate's rows first."""
    first = "gate_up_proj" if module.has_gate else "up_proj"
    in_order = module.is_concatenated and not module.is_transposed
    normed = getattr(module, "has_post_expert_norm", False)
    return in_order and not normed and set(_tensor_names(module)) == {first, "down_proj"}


def experts_activation(module: Any) -> Callable[[Tensor], Tensor]:
    """What comes between an expert's two products."""
    return module._apply_gate if module.has_gate else module.act_fn


def experts_gate(module: Any, device: torch.device) -> Gate | None:
    if not module.has_gate:
        return None
    activate = experts_activation(module)
    n = module.down_proj.shape[-1]
    return _gate_of(lambda gate, up: activate(torch.cat([gate, up], -1)), n, device)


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
        x, y = (
            torch.linspace(-end, end, len(gate) * size, device=device).view(1, -1, size)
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
    except Exception:  # Code that needs more than a stand-in offers has some other form.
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
