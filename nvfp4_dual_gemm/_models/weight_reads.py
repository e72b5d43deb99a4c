"""Finds the linear layers whose weight a model's own code reads, which cannot be packed.

Some models multiply by a layer's weight themselves, rescale it, or cast an input to its dtype.
"""

import dis
import inspect
import re
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import Any

from torch import nn

_USES = "weight", "to", "float"  # A router casts its layer to fp32, which a packed one cannot take.
# What runs only while a model is built or rebuilt.
_SETUP = re.compile(r"(^|_)(init|initialize|reset|resize|resized|tie|from)(_|$)")
_FRAMEWORK = ("torch.nn.modules.module", "transformers.modeling_utils", "transformers.generation.")


def is_only_called(model: nn.Module, name: str) -> bool:
    """Whether the layer is a plain linear one, and no module around it reads its weight."""
    if type(model.get_submodule(name)).forward is not nn.Linear.forward:
        return False
    parts = name.split(".")
    for depth in range(len(parts)):
        owner: Any = type(model.get_submodule(".".join(parts[:depth])))
        path = tuple(part for part in parts[depth:] if not part.isdigit())
        for is_from_self, chain in _weights_read(owner):
            if chain and (path == chain if is_from_self else path[-len(chain) :] == chain):
                return False
    return True


@cache
def _weights_read(kind: type) -> set[tuple[bool, tuple[str, ...]]]:
    """For each `x.a.b.weight` or the like in its methods: whether x is `self`, and ("a", "b")."""
    reads = set()
    for code in _code_of(kind):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for place, step in enumerate(steps[:-1]):
            if _is_attribute(step) and step.argval in _USES:
                start = place
                while _is_attribute(steps[start - 1]):
                    start -= 1
                chain = tuple(link.argval for link in steps[start:place])
                is_from_self = steps[start - 1].argval == "self"
                is_layer = is_from_self or step.argval == "weight"
                if is_layer and steps[place + 1].argval != "device":
                    reads.add((is_from_self, chain))
    return reads


def _is_attribute(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD")


def _code_of(kind: type) -> Iterator[CodeType]:
    """That of its methods and properties, and of the functions beside it that they call."""
    bases = [base for base in kind.__mro__ if not base.__module__.startswith(_FRAMEWORK)]
    members = [
        getattr(member, "fget", getattr(member, "__func__", member))
        for base in bases
        for name, member in vars(base).items()
        if not _SETUP.search(name)
    ]
    seen = set()
    while members:
        function = members.pop()
        if not inspect.isfunction(function) or (function := inspect.unwrap(function)) in seen:
            continue
        seen.add(function)
        codes = [function.__code__]
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
            called = (function.__globals__.get(name) for name in code.co_names)
            members += [f for f in called if getattr(f, "__module__", "") == function.__module__]
        yield from codes
