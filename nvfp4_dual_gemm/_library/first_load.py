"""Checks a binary before its first use on a kind of GPU where our kernels have never run."""

import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor

import torch

from .. import _jit
from . import checking, rules, trials
from .binaries import Binary

_PROVEN_CAPABILITIES = {(9, 0)}
_CAPTURE_MODE_RELAXED = 2


@functools.cache
def require_sound(binary: Binary, device: torch.device) -> None:
    """It has a thread of its own, where the caller's modes and graph capture do not reach."""
    if torch.cuda.get_device_capability(device) not in _PROVEN_CAPABILITIES:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_check_aside, binary, device).result()


def _check_aside(binary: Binary, device: torch.device) -> None:
    torch.cuda.set_device(device)
    # Otherwise, to wait for any stream would end a capture in another thread.
    mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
    if status := ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode)):
        rules.refuse(f"cuThreadExchangeStreamCaptureMode failed with CUresult {status}")
    torch.cuda.set_stream(torch.cuda.Stream(device))
    while torch.cuda.is_current_stream_capturing():  # torch deals out the same streams in turn.
        torch.cuda.set_stream(torch.cuda.Stream(device))
    require_right(checking.Gpu(device), binary)


def require_right(subject: checking.Subject, binary: Binary) -> None:
    for shape in trials.SHAPES:
        for outcome in checking.check(subject, binary, shape):
            if outcome.error is None:
                continue
            config = outcome.served_by or outcome.asked_for or "the best config"
            remedy = f"Set NVFP4_TARGET={_jit.PTX_TARGET} to use only the kernels for any GPU. "
            rules.refuse(
                f"{binary}, built for {subject.target}, fails its first check on {subject.name}. "
                f"With {config} on {'x'.join(map(str, shape))}: {outcome.error}. "
                f"{remedy if subject.target != _jit.PTX_TARGET else ''}"
                "Please report this, with what `nvfp4-dual-gemm check --library` prints"
            )
