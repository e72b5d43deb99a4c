"""What the tests may ask of this machine."""

import pytest
import torch

from nvfp4_dual_gemm import _jit


def _why_no_gpu():
    if not torch.cuda.is_available():
        return "needs an NVIDIA GPU, Ampere or later, and none is visible"
    try:
        _jit.targets()
    except RuntimeError as error:
        return str(error)
    return None


WHY_NO_GPU = _why_no_gpu()
needs_cuda_torch = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
