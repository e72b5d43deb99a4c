"""From a checkpoint's path to a model: its files, its config and its class."""

import copy
import json
import os
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedConfig
from transformers.models.auto import modeling_auto
from transformers.utils import cached_file
from transformers.utils.hub import cached_files

from .._library import rules
from .._library.checkpoint import files
from .._library.checkpoint.config import Config, read_json
from .._library.options import InputChoice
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
_REGISTRIES = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    modeling_auto.MODEL_MAPPING,
)


def load(path: str | os.PathLike[str], quantize_input: InputChoice, options: dict[str, Any]) -> Any:
    for option in _REFUSED_OPTIONS:
        if options.get(option) is not None:
            raise ValueError(f"{option} must be None for load_model, but is {options[option]!r}")
    hub = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    old_spelling = options.pop("torch_dtype", None)
    dtype = options.pop("dtype", None) or old_spelling or "auto"
    trust = options.pop("trust_remote_code", None)

    names = "config.json", "hf_quant_config.json", "generation_config.json", files.INDEX
    folder = _download(path, names, hub)
    stored = Config.read(folder)
    config = options.pop("config", None)
    if isinstance(config, PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        config, options = _model_config(config or path, stored, config is None, trust, hub, options)
    scheme = _take_scheme(config, stored, path)
    scheme.quantize_input = quantize_input
    if dtype == "auto":
        dtype = config.dtype if config.dtype in rules.HALF_DTYPES else torch.bfloat16

    if not (options.get("variant") or getattr(config, "transformers_weights", None)):
        # transformers then reads no index of its own, and the quantizer gives it the other files.
        config.transformers_weights = _first_file(path, folder, hub)
    kind = _model_class(config, trust)
    if not (trust or options.get("generation_config")):
        options["generation_config"] = _generation_config(kind, folder, stored.model or config)
    hub.pop("force_download", None)  # All of it is fresh by now.
    loaded = kind.from_pretrained(
        path,
        config=config,
        quantization_config=scheme,
        dtype=dtype,
        trust_remote_code=trust,
        **hub,
        **options,
    )
    vars((loaded[0] if isinstance(loaded, tuple) else loaded).config).pop("transformers_weights", 0)
    return loaded


def _download(path: str | os.PathLike[str], names: Any, hub: dict[str, Any]) -> Path:
    """The checkpoint's folder, with each of these files that the checkpoint has."""
    if Path(path).is_dir():
        return Path(path, hub.get("subfolder") or "")
    if Path(path).is_absolute() or Path(path).exists():
        raise FileNotFoundError(f"path must be a checkpoint's folder, but {path} is none")
    found = [
        cached_file(path, n, _raise_exceptions_for_missing_entries=False, **hub) for n in names
    ]
    if not any(found):
        raise FileNotFoundError(f"{path} is no folder, and no model on the Hugging Face Hub")
    return Path(next(file for file in found if file)).parent


def _first_file(path: str | os.PathLike[str], folder: Path, hub: dict[str, Any]) -> str:
    if not Path(path).is_dir():
        cached_file(path, files.WEIGHTS, _raise_exceptions_for_missing_entries=False, **hub)
        if (folder / files.INDEX).exists():
            shards = [str(f.relative_to(folder)) for f in files.read_index(folder / files.INDEX)]
            cached_files(path, shards, _raise_exceptions_for_missing_entries=False, **hub)
    first = next(iter(files.locate(folder)))
    if not first.is_file():
        raise FileNotFoundError(f"the checkpoint file {first} does not exist")
    return str(first.relative_to(folder))


def _model_config(
    path: Any, stored: Config, is_own: bool, trust: bool | None, hub: Any, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """transformers takes only plain UTF-8, so it gets a copy, unless it needs the model's code."""
    is_known = stored.model.get("model_type") in transformers.CONFIG_MAPPING
    needs_code = "auto_map" in stored.model and (trust or not is_known)
    read = {"return_unused_kwargs": True, "trust_remote_code": trust} | options
    if needs_code or not is_own:
        return AutoConfig.from_pretrained(path, **hub, **read)
    if not stored.model:
        raise FileNotFoundError(f"the checkpoint {path} has no config.json")
    if not is_known:
        kind = stored.model.get("model_type")
        raise ValueError(
            f"the config.json of {path} must have a model_type that transformers "
            f"{transformers.__version__} knows, but has {kind!r}"
        )
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(stored.model))
        config, unused = AutoConfig.from_pretrained(folder, **read)
    config.name_or_path = os.fspath(path)
    return config, unused


def _generation_config(kind: Any, folder: Path, config: Any) -> Any:
    """transformers would pass over a file that it cannot read, and lose its stop tokens."""
    own: Any = getattr(kind, "generation_config_class", None) or GenerationConfig
    if (file := folder / "generation_config.json").exists():
        return own.from_dict(read_json(file))
    return own.from_model_config(config)


def _take_scheme(config: Any, stored: Config, path: str | os.PathLike[str]) -> Scheme:
    """Removes the quantisation config, or transformers would pick its own quantizer for it."""
    owners = config, config.get_text_config(decoder=True)
    found = [vars(owner).pop("quantization_config", None) for owner in owners]
    own = found[0] or found[1] or {}
    scheme = Scheme(**(own if isinstance(own, dict) else own.to_dict()))
    if not scheme.stored and not stored.modelopt:
        raise ValueError(
            f"{path} is not quantised: it has no hf_quant_config.json, and no quantization_config "
            "in config.json. Load it with transformers, and pass it to quantize_model"
        )
    Config({"quantization_config": scheme.stored}, stored.modelopt).require_nvfp4()
    return scheme


def _model_class(config: Any, trust: bool | None) -> Any:
    """The class that saved the checkpoint, or else transformers' for the same type and task."""
    if trust and getattr(config, "auto_map", None):
        return AutoModelForCausalLM
    names = config.architectures or ()
    named = [getattr(transformers, name) for name in names if hasattr(transformers, name)]
    fitting = [kind for kind in named if kind.config_class is type(config)]
    typed: list[Any] = [
        registry[type(config)] for registry in _REGISTRIES if type(config) in registry
    ]
    typed = [kind for kind in typed if getattr(kind, "config_class", None) is type(config)]
    tasks = tuple(task for name in names for task in re.findall(r"For[A-Z]\w*$|Model$", name))
    alike = [kind for kind in typed if kind.__name__.endswith(tasks)]
    return next(iter([*fitting, *alike, *named, *typed]), AutoModelForCausalLM)
