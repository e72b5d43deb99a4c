"""Finds and reads a checkpoint's safetensors files, for single layers and whole models alike."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from .config import Config, read_json, require_plain_header

WEIGHTS = "model.safetensors"
INDEX = WEIGHTS + ".index.json"

Files = Mapping[Path, Sequence[str]]  # Each with the keys that an index promises of it.

# What stands beside a model's weights and is no part of them: Mistral's copy of them under other
# names, an adapter, and a variant such as model.fp16.safetensors.
_VARIANT = re.compile(r"model\.(?!safetensors)")
_ASIDE = re.compile(f"consolidated|adapter_model|{_VARIANT.pattern}")


class Checkpoint:
    """The layer under `prefix` in the files at `path`."""

    def __init__(self, path: str | os.PathLike[str], prefix: str) -> None:
        self.path = Path(path)
        self.prefix = prefix.removesuffix(".") + "." if prefix else ""
        self.config = Config.read(self.path if self.path.is_dir() else self.path.parent)

    def tensors(self, *stems: str) -> dict[str, Tensor]:
        """All under the prefix. They must be NVFP4, or only those under `stems` if it has any."""
        self.config.require_nvfp4(*stems or [self.prefix])
        return read(locate(self.path), self.prefix)


def locate(path: Path) -> Files:
    """The files of the checkpoint at `path`: one of them, their index, or their folder."""
    if not path.is_dir():
        return read_index(path) if path.suffix == ".json" else {path: ()}
    indexes = _candidates(path, "*.safetensors.index.json")
    if len(indexes) > 1 and path / INDEX not in indexes:
        raise ValueError(f"{path} has several indexes; name one of {[i.name for i in indexes]}")
    if not indexes:
        if files := _candidates(path, "*.safetensors"):
            return dict.fromkeys(files, ())
        raise FileNotFoundError(f"{path} holds no .safetensors file")

    # Saving shards leaves an earlier single file behind, and saving one file an earlier index.
    index = path / INDEX if len(indexes) > 1 else indexes[0]
    shards, single = read_index(index), path / WEIGHTS
    if single in shards or not single.exists():
        return shards
    if not any(shard.exists() for shard in shards):
        return {single: ()}
    raise ValueError(
        f"{path} holds two checkpoints, {single.name} and the shards of {index.name}: "
        "delete the one that is out of date"
    )


def complete(named: Sequence[Path]) -> Files:
    """These files and, if they are of their folder's own checkpoint, the rest of that."""
    files: Files = dict.fromkeys(named, ())
    located = {} if _VARIANT.match(named[0].name) else locate(named[0].parent)
    return {**files, **located} if located.keys() & files.keys() else files


def read_index(index: Path) -> Files:
    homes = read_json(index).get("weight_map")
    if not (homes and isinstance(homes, dict) and all(isinstance(f, str) for f in homes.values())):
        raise ValueError(f"{index} is not a safetensors index: it has no map of keys to files")
    keys: dict[str, list[str]] = {}
    for key, name in homes.items():
        keys.setdefault(name, []).append(key)
    for name in keys:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(f"{index} must name files inside its folder, but names {name}")
    return {index.parent / name: keys[name] for name in sorted(keys)}


def read(files: Files, prefix: str = "") -> dict[str, Tensor]:
    """The tensors under `prefix`. They map the files, so their bytes are read only when used."""
    tensors: dict[str, Tensor] = {}
    homes: dict[str, Path] = {}
    for file, promised in files.items():
        wanted = {key for key in promised if key.startswith(prefix)}
        if promised and not wanted:
            continue
        found = _read_file(file, prefix)
        if absent := wanted - found.keys():
            raise ValueError(f"the index lists {min(absent)} in {file}, which lacks it")
        if twice := found.keys() & tensors.keys():
            raise ValueError(f"{min(twice)} is in both {homes[min(twice)]} and {file}")
        tensors |= found
        homes |= dict.fromkeys(found, file)
    return tensors


def _read_file(file: Path, prefix: str) -> dict[str, Tensor]:
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError as error:
        raise ImportError("reading a checkpoint needs `pip install safetensors`") from error

    if not file.is_file():
        raise FileNotFoundError(f"the checkpoint file {file} does not exist")
    try:
        with safe_open(file, framework="pt") as opened:
            keys, header = opened.keys(), opened.metadata()
            found = {key: opened.get_tensor(key) for key in keys if key.startswith(prefix)}
    except SafetensorError as error:
        raise ValueError(f"{file} is truncated or is not a safetensors file: {error}") from None
    if found:
        require_plain_header(file, header)
    return found


def _candidates(folder: Path, pattern: str) -> list[Path]:
    """macOS leaves a hidden ._NAME beside each file that it copies."""
    files = sorted(file for file in folder.glob(pattern) if not file.name.startswith("."))
    return [file for file in files if not _ASIDE.match(file.name)] or files
