"""From a checkpoint to a model."""

import copy
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.utils import cached_file

from .._library import rules
from .._library.checkpoint.config import read_json
from .quantizer import Scheme

_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
_REFUSED_OPTIONS = ("distributed_config", "gguf_file", "quantization_config", "tp_plan")


def load(path: str | os.PathLike[str], quantize_input: bool | None, options: dict[str, Any]) -> Any:
    for option in _REFUSED_OPTIONS:
        if options.get(option) is not None:
            raise ValueError(f"{option} must be None for load_model, but is {options[option]!r}")
    hub = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    old_spelling = options.pop("torch_dtype", None)
    dtype = options.pop("dtype", None) or old_spelling or "auto"
    wants_report = options.pop("output_loading_info", False)
    trust = options.pop("trust_remote_code", None)

    config = options.pop("config", None) or path
    if isinstance(config, PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        config, options = AutoConfig.from_pretrained(
            config, return_unused_kwargs=True, trust_remote_code=trust, **hub, **options
        )
    scheme = _take_scheme(config, path, hub)
    scheme.quantize_input = quantize_input
    if dtype == "auto":
        dtype = config.dtype if config.dtype in rules.HALF_DTYPES else torch.bfloat16

    model, report = _model_class(config, trust).from_pretrained(
        path,
        config=config,
        quantization_config=scheme,
        dtype=dtype,
        output_loading_info=True,
        trust_remote_code=trust,
        **hub,
        **options,
    )
    if unloaded := sorted([*report["missing_keys"], *(m[0] for m in report["mismatched_keys"])]):
        others = f" and {len(unloaded) - 1} more" * (len(unloaded) > 1)
        raise ValueError(f"the checkpoint lacks {unloaded[0]}{others}, in this model's shape")
    return (model, report) if wants_report else model


def _take_scheme(config: Any, path: str | os.PathLike[str], hub: dict[str, Any]) -> Scheme:
    """Removes the quantisation config, or transformers would pick its own quantizer for it."""
    owners = config, config.get_text_config(decoder=True)
    found = [vars(owner).pop("quantization_config", None) for owner in owners]
    stored = found[0] or found[1] or {}
    scheme = Scheme(**(stored if isinstance(stored, dict) else stored.to_dict()))
    name = "hf_quant_config.json"
    if file := cached_file(path, name, _raise_exceptions_for_missing_entries=False, **hub):
        scheme.modelopt = read_json(Path(file))
    if not scheme.stored and not scheme.modelopt:
        raise ValueError(
            f"{path} is not quantised: it has no {name}, and no quantization_config in "
            "config.json. Load it with transformers, and pass it to quantize_model"
        )
    return scheme


def _model_class(config: Any, trust: bool | None) -> Any:
    """The class that saved the checkpoint, if transformers has it."""
    is_remote = trust and getattr(config, "auto_map", None)
    names = () if is_remote else config.architectures or ()
    known = (getattr(transformers, name) for name in names if hasattr(transformers, name))
    return next(known, AutoModelForCausalLM)
