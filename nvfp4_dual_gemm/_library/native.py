"""Builds and loads the kernels."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _build

_loading = threading.Lock()


def load_launcher(operator: str, tensors: Sequence[Tensor]) -> None:
    device = next(t.device for t in tensors if t.is_cuda)
    with _loading:
        kernels = ("kernels.cu", "library/quantize.cu")
        torch.ops.load_library(
            str(_build.build("library/launcher.cpp", kernels, _build.target(device)))
        )
