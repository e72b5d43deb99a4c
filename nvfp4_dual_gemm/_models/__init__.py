"""Whole transformers models on the library's layers.

loading.py and converting.py are the two ways in. Both end with layers.py's modules in the model,
in the places that forms.py recognises, and with quantizer.py attached to it. For a checkpoint,
slots.py has transformers load each quantised tensor as it is stored, and restoring.py makes layers
of them. saving.py writes them back.

transformers is an extra, so only a call imports them.
"""

import os
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any, TypeVar

Model = TypeVar("Model")


def load_model(
    path: str | os.PathLike[str], /, *, quantize_input: bool | None = None, **options: Any
) -> Any:
    """Loads a ModelOpt or compressed-tensors NVFP4 checkpoint as a transformers model.

    The weights stay packed. A checkpoint that cannot be computed, or that lacks a weight, raises a
    ValueError that names the cause. See docs/models.md.

    Args:
        path: a folder, or a model's name on the Hugging Face Hub.
        quantize_input: whether the layers' inputs are rounded to NVFP4. By default they are on
            B200 and B300, where the checkpoint has factors for them, and otherwise stay 16-bit.
        options: for `from_pretrained`, such as `device_map` and `dtype`.
    """
    _require_transformers()
    from .loading import load

    return load(path, quantize_input, options)


def quantize_model(
    model: Model, /, *, exclude: str | Iterable[str] = (), quantize_input: bool | None = None
) -> Model:
    """Rounds a 16-bit model's linear layers and experts to NVFP4, in place, and returns it.

    The output head, routers, tied layers and those whose sizes the kernels do not take stay as
    they are. After a ValueError, all of the model is as it was. See docs/models.md.

    Args:
        model: a transformers model in bf16 or fp16, on any devices.
        exclude: more modules to leave, with all that is in them: names, or patterns such as
            "*.self_attn".
        quantize_input: whether the layers' inputs are rounded to NVFP4 too, or stay 16-bit.
    """
    _require_transformers()
    from .converting import convert

    convert(model, [exclude] if isinstance(exclude, str) else list(exclude), quantize_input)
    return model


def _require_transformers() -> None:
    if find_spec("transformers") is None:
        raise ImportError("whole models need `pip install 'nvfp4-dual-gemm[models]'`")
