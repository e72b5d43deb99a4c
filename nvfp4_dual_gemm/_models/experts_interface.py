"""transformers' interface for a layer of experts, which holds them all in two stacks."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

# What checkpoints call an expert's linear layers, with down last.
GATED_NAMINGS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("gate_up_proj", "down_proj"),
)
UNGATED_NAMING = ("up_proj", "down_proj")


def is_experts(module: nn.Module) -> bool:
    """Whether it follows the interface, in any of its variants."""
    return hasattr(module, "_apply_gate") and hasattr(module, "has_gate")


def has_plain_experts(module: Any) -> bool:
    """Whether its only state is two stacks of (outputs, inputs) matrices, any gate's rows first."""
    in_order = module.is_concatenated and not module.is_transposed
    normed = getattr(module, "has_post_expert_norm", False)
    state = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    return in_order and not normed and state == {first_stack(module), "down_proj"}


def first_stack(module: Any) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


def experts_activation(module: Any) -> Callable[[Tensor], Tensor]:
    """What comes between an expert's two products. The bound method could not be unpickled."""
    return partial(type(module)._apply_gate, module) if module.has_gate else module.act_fn
