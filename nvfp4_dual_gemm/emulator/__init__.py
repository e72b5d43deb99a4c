"""Runs a Blackwell kernel's real host code and PTX on the CPU, and checks it as it goes.

    api.py, report.py, binding.py               calls, findings and counts
    source.py, build.py, ninja.py, cache.py     building a .cu file and the core, at first use
    entries/, include/                          the C++ side of a call
    submitted/                                  the toolkit, torch and utils that a submission sees
    core/host/                                  the stand-in runtime and driver
    core/ptx/, core/isa/                        the parser, and each family of instructions
    core/machine/                               threads, scheduling, clocks and the ordering rules

Tests use `api.call`, which runs a .cu file on any named arguments, with a `seed` and an `arch`.
"""

from nvfp4_dual_gemm.emulator.api import custom_kernel

__all__ = ["custom_kernel"]
