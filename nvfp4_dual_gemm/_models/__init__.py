"""Whole transformers models on the library's layers.

loading.py and converting.py are the two ways in. Both end with layers.py's modules in the model,
fused where gate_probes.py recognises the arithmetic, and with quantizer.py attached to it.

weight_loading.py runs one load: key_places.py tells where each tensor belongs, stored_layers.py has
transformers load the quantised ones just as they are stored, and restoring.py makes layers of them.
origin.py keeps what those layers do not hold, and saving.py writes all of it back.

transformers is an extra, so only a call imports them.
"""

import os
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any, TypeVar

from .._library.options import InputChoice
from . import gate_probes

sys.modules[f"{__name__}.forms"] = gate_probes  # Pickles from version 0.1 know it by that name.

Model = TypeVar("Model")


def load_model(
    path: str | os.PathLike[str], /, *, quantize_input: InputChoice = None, **options: Any
) -> Any:
    """Loads a ModelOpt or compressed-tensors NVFP4 checkpoint as a transformers model.

    The weights stay packed. A checkpoint that cannot be computed, or that lacks a weight, raises a
    ValueError that names the cause. See docs/models.md.

    Args:
        path: a folder, or a model's name on the Hugging Face Hub.
        quantize_input: whether the layers' inputs are rounded to NVFP4, or "fp8". By default that
            is as it was saved. If no choice was saved, they are rounded on Blackwell GPUs, where
            the checkpoint has factors for them, and otherwise stay 16-bit.
        options: for `from_pretrained`, such as `device_map` and `dtype`.
    """
    _require_transformers()
    from .loading import load

    return load(path, quantize_input, options)


def quantize_model(
    model: Model, /, *, exclude: str | Iterable[str] = (), quantize_input: InputChoice = None
) -> Model:
    """Rounds a 16-bit model's linear layers and experts to NVFP4, in place, and returns it.

    The output head, routers, tied layers and those of odd sizes stay as they are. After a
    ValueError, all of the model is as it was. See docs/models.md.

    Args:
        model: a transformers model in bf16 or fp16, on any devices.
        exclude: more modules to leave, with all that is in them: names, or patterns such as
            "*.self_attn".
        quantize_input: whether the layers' inputs are rounded to NVFP4 too, or stay 16-bit.
            "fp8" lets calls with many tokens run on Hopper's FP8 tensor cores.
    """
    _require_transformers()
    from .converting import convert

    convert(model, [exclude] if isinstance(exclude, str) else list(exclude), quantize_input)
    return model


def register_with_transformers() -> None:
    """Has `from_pretrained` load ModelOpt's checkpoints and ours, as `load_model` does.

    Tools that take a path then work, such as `transformers.pipeline` and lm-eval.
    """
    _require_transformers()
    from .quantizer import register

    if (other := register()) is not None:
        raise RuntimeError(f"{other} already loads ModelOpt's checkpoints: use load_model")


def _require_transformers() -> None:
    if find_spec("transformers") is None:
        raise ImportError("whole models need `pip install 'nvfp4-dual-gemm[models]'`")
