"""The steps of a call that csrc/bindings/library/entry.cpp takes, since Python would be slow."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _build, _jit

ABSENT = 255  # As a place: the address is null, or the value is 1.


class Entry(NamedTuple):
    """traits(arguments) gives bytes that say which are None, and of each tensor its dtype, device,
    shape, strides and alignment, and whether it has an address.

    empty(traits, plainly) makes a tensor with those traits. torch's C interface does not say why it
    could not, so `plainly` is then called to raise the right error.

    call(allocators, addresses, values, end, launch, arguments) makes the outputs, and returns the
    only one or all. Before that it packs a struct of csrc/host/calls.h for `launch`. For each
    address and value, a byte gives its place among the arguments, which the outputs follow.

    enqueue(run, call, decision, workspace) calls the nvfp4_run at that address, on torch's current
    stream of the decision's device.
    """

    traits: Callable[[tuple[Any, ...]], bytes]
    empty: Callable[[bytes, Callable[[], Tensor]], Tensor]
    call: Callable[..., Any]
    enqueue: Callable[[int, bytes, bytes, Tensor | None], None]


def path() -> Path:
    """Builds it, unless the wheel or the cache has it. It has no kernels, so it suits any GPU."""
    return _build.binary("entry", "bindings/library/entry.cpp", _jit.PTX_TARGET)


@functools.cache
def load() -> Entry:
    steps = ctypes.PyDLL(str(path())).nvfp4_entry
    steps.argtypes, steps.restype = [ctypes.py_object], ctypes.py_object
    return Entry(*steps(Tensor))


def allocator(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """As torch.empty with these arguments, which it does not parse again."""
    plainly = functools.partial(torch.empty, shape, dtype=dtype, device=device)
    return functools.partial(load().empty, load().traits((plainly(),)), plainly)
