"""Stands in for the `utils` that the contest's runner puts beside a submission.

The names, arguments and results are those of problems/nvidia/utils.py in gpu-mode's
reference-kernels. This folder goes on a checked file's path, so it holds nothing else.
"""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor


def set_seed(seed: int = 42) -> None:
    for seed_one in (random.seed, numpy.random.seed, torch.manual_seed):
        seed_one(seed)


def get_device(use_cuda: bool = True) -> torch.device:
    return torch.device("cuda" if use_cuda and torch.cuda.is_available() else "cpu")


def verbose_allclose(
    received: Tensor, expected: Tensor, rtol: float = 1e-5, atol: float = 1e-8, max_print: int = 5
) -> list[str]:
    """Lines that describe the mismatches. A NaN or an infinity matches only its like."""

    def agree(ours: Tensor, theirs: Tensor) -> Tensor:
        return torch.isclose(ours.double(), theirs.double(), rtol, atol, equal_nan=True)

    return _mismatches(received, expected, agree, max_print)


def verbose_allequal(received: Tensor, expected: Tensor, max_print: int = 5) -> list[str]:
    return _mismatches(received, expected, torch.eq, max_print)


def match_reference(
    data: Any,
    output: Tensor,
    reference: Callable[[Any], Tensor],
    rtol: float = 1e-5,
    atol: float = 1e-8,
) -> tuple[bool, str]:
    lines = verbose_allclose(output, reference(data), rtol, atol)
    return not lines, "\n".join(lines)


def make_match_reference(
    reference: Callable[[Any], Tensor], **tolerances: float
) -> Callable[[Any, Tensor], tuple[bool, str]]:
    return lambda data, output: match_reference(data, output, reference, **tolerances)


@contextlib.contextmanager
def DeterministicContext() -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        cudnn = torch.backends.cudnn
        with cudnn.flags(enabled=cudnn.enabled, deterministic=True, allow_tf32=False):
            yield
    finally:
        torch.use_deterministic_algorithms(before)


def clear_l2_cache() -> None:
    """Overwrites the cache twice. Without a GPU there is none."""
    if torch.cuda.is_available():
        size = torch.cuda.get_device_properties().L2_cache_size
        torch.zeros(2 * size, dtype=torch.uint8, device="cuda")


clear_l2_cache_large = clear_l2_cache


def _mismatches(
    received: Tensor, expected: Tensor, agree: Callable[[Tensor, Tensor], Tensor], shown: int
) -> list[str]:
    if received.shape != expected.shape:
        return [f"the shape must be {tuple(expected.shape)}, but is {tuple(received.shape)}"]
    places = agree(received, expected).logical_not().nonzero()
    if not len(places):
        return []
    firsts = map(tuple, places[:shown].tolist())
    lines = [f"{at} is {received[at].item()}, not {expected[at].item()}" for at in firsts]
    return [f"{len(places)} of {expected.numel()} elements differ", *lines]
