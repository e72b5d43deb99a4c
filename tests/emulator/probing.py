"""Runs the kernels in kernels/, in the emulator or on the GPU."""

import ctypes
import functools
import random
import subprocess
import tempfile
from pathlib import Path

import torch

from nvfp4_dual_gemm import _build
from nvfp4_dual_gemm.emulator import api, binding, build

KERNELS = Path(__file__).with_name("kernels")


def random_bytes(count, seed=0):
    """The same on every machine and with every version of torch."""
    return torch.frombuffer(bytearray(random.Random(seed).randbytes(count)), dtype=torch.uint8)


def emulate(kernel, source, settings, output, **options):
    """Fills `output` and returns the report. `settings` is a tensor for the host code."""
    return api.call(kernel, {"a": source, "settings": settings, "c": output}, **options)


def run_on_gpu(kernel, source, settings, output):
    arguments = {"a": source.cuda(), "settings": settings, "c": output.cuda()}
    _gpu_library(kernel).emulator_entry(binding.pack(arguments))
    output.copy_(arguments["c"])


@functools.cache
def _gpu_library(kernel):
    target = _build.target()
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, f"{kernel.stem}.so")
        flags = [f"-gencode=arch=compute_{target},code=sm_{target}", "-shared", "-Xcompiler=-fPIC"]
        flags += [f"-L{_build.cuda_home() / 'lib'}", "-Xlinker=-Bsymbolic", f"-I{build.INCLUDE}"]
        subprocess.run([_build.nvcc(), *flags, kernel, "-o", library], check=True)
        return ctypes.CDLL(str(library))
