"""MLPs, linear layers and experts on NVFP4 weights. See docs/library.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._after_torch import import_after_torch

if TYPE_CHECKING:
    from ._library.experts import NVFP4Experts
    from ._library.layout import to_blocked
    from ._library.linear import NVFP4Linear
    from ._library.module import NVFP4SwiGLU
    from ._library.operators import dequantize, dual_gemm, gemm, quantize
    from ._models import load_model, quantize_model

__all__ = [
    "NVFP4Experts",
    "NVFP4Linear",
    "NVFP4SwiGLU",
    "dequantize",
    "dual_gemm",
    "gemm",
    "load_model",
    "quantize",
    "quantize_model",
    "to_blocked",
]

_HOMES = {
    "NVFP4Experts": "_library.experts",
    "NVFP4Linear": "_library.linear",
    "NVFP4SwiGLU": "_library.module",
    "dequantize": "_library.operators",
    "dual_gemm": "_library.operators",
    "gemm": "_library.operators",
    "load_model": "_models",
    "quantize": "_library.operators",
    "quantize_model": "_models",
    "to_blocked": "_library.layout",
}


def __getattr__(name: str) -> Any:
    """Imports each name on first use, so that the command line starts without torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# A program saved by torch.export names our operators, and nothing else would register them.
import_after_torch(f"{__name__}._library.registry")
