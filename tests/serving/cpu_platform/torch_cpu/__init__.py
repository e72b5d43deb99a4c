"""Runs vLLM's CUDA wheel on a CPU, with torch standing in for the C++ of its CPU build."""

import os


def detect():
    return "torch_cpu.platform.TorchCpu" if os.environ.get("TORCH_CPU_PLATFORM") else None
