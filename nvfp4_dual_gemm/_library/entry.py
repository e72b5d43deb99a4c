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

Arguments = tuple[Any, ...]

# Takes a struct of csrc/host/calls.h, and the tensors whose addresses begin it.
Launch = Callable[[bytes, Sequence[Tensor | None]], None]


class Blank(NamedTuple):
    """A tensor to make. torch's C interface does not say why it could not, so `plainly` is then
    called to raise the right error."""

    traits: bytes
    plainly: Callable[[], Tensor]


class Filling(NamedTuple):
    """For a call into its last argument, which CTAs write while others still read."""

    spans: bytes  # The bytes that each argument covers, as int64.
    refuse: Callable[[int], object]  # Takes the place of an input that the last overlaps.
    mark_changed: Callable[[Tensor], object] = torch.autograd.graph.increment_version


class Kind(NamedTuple):
    """How to make any call that is like the one it was worked out for.

    Its struct has addresses, values and an end. For each of the first two, a byte gives its place
    among the arguments, which the outputs follow.
    """

    outputs: tuple[Blank, ...]
    addresses: bytes
    values: bytes
    end: bytes
    launch: Launch
    filling: Filling | None = None


class Entry(NamedTuple):
    """traits(arguments) gives bytes that say which are None, and of each tensor its dtype, device,
    shape, strides and alignment, and whether it has an address.

    empty(*blank) makes a tensor.

    call(kinds, work_out, options, arguments) returns a call's only output, or all. Calls are alike
    if they share `work_out`, their traits and that slice of their arguments. For the first, it puts
    work_out(arguments) in the dict `kinds`: a Kind, or a function that takes the arguments instead.

    enqueue(run, decided, decide, call, tensors) calls the nvfp4_run at that address, on torch's
    current stream of the decision's device. If the list `decided` is empty, decide(call) must add
    the decision's bytes, paired with a function that makes its workspace.
    """

    traits: Callable[[Arguments], bytes]
    empty: Callable[[bytes, Callable[[], Tensor]], Tensor]
    call: Callable[[dict[object, Any], Callable[[Arguments], Any], slice, Arguments], Any]
    enqueue: Callable[..., None]


def path() -> Path:
    """Builds it, unless the wheel or the cache has it. It has no kernels, so it suits any GPU."""
    return _build.binary("entry", "bindings/library/entry.cpp", _jit.PTX_TARGET)


@functools.cache
def load() -> Entry:
    steps = ctypes.PyDLL(str(path())).nvfp4_entry
    steps.argtypes, steps.restype = [ctypes.py_object], ctypes.py_object
    return Entry(*steps(Tensor))


def blank(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Blank:
    plainly = functools.partial(torch.empty, shape, dtype=dtype, device=device)
    return Blank(load().traits((plainly(),)), plainly)


def allocator(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """As torch.empty with these arguments, which it does not parse again."""
    return functools.partial(load().empty, *blank(shape, dtype, device))
