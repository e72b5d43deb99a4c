"""MLPs, linear layers and experts on NVFP4 weights. See docs/library.md."""

from ._library.experts import NVFP4Experts
from ._library.gpu import prepare
from ._library.layout import to_blocked
from ._library.linear import NVFP4Linear
from ._library.operators import dequantize, dual_gemm, gemm, quantize
from ._library.swiglu import NVFP4SwiGLU
from ._models import load_model, quantize_model, register_with_transformers

__all__ = [
    "NVFP4Experts",
    "NVFP4Linear",
    "NVFP4SwiGLU",
    "dequantize",
    "dual_gemm",
    "gemm",
    "load_model",
    "prepare",
    "quantize",
    "quantize_model",
    "register_with_transformers",
    "to_blocked",
]
