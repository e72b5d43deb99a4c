"""Finds tensors in a safetensors file, an index of shards, or a folder that holds either."""

import os
from pathlib import Path

from torch import Tensor

from .config import Config, read_json, require_plain_header


class Checkpoint:
    """The layer under `prefix` in the files at `path`."""

    def __init__(self, path: str | os.PathLike[str], prefix: str) -> None:
        self.path = Path(path)
        self.prefix = prefix.removesuffix(".") + "." if prefix else ""
        self.config = Config.read(self.path if self.path.is_dir() else self.path.parent)

    def tensors(self, *stems: str) -> dict[str, Tensor]:
        """Those whose keys start with one of `stems`, or by default with the prefix."""
        try:
            from safetensors import SafetensorError, safe_open
        except ImportError as error:
            raise ImportError("reading a checkpoint needs `pip install safetensors`") from error

        stems = stems or (self.prefix,)
        self.config.require_nvfp4(*stems)
        files, listed = _locate(self.path, stems)
        tensors: dict[str, Tensor] = {}
        for file in files:
            if not file.is_file():
                raise FileNotFoundError(f"the checkpoint file {file} does not exist")
            try:
                with safe_open(file, framework="pt") as opened:
                    keys, header = opened.keys(), opened.metadata()
                    found = {key: opened.get_tensor(key) for key in keys if key.startswith(stems)}
            except SafetensorError as error:
                raise ValueError(
                    f"{file} is truncated or is not a safetensors file: {error}"
                ) from None
            if found:
                require_plain_header(file, header)
            if twice := found.keys() & tensors.keys():
                raise ValueError(f"{min(twice)} is in {file} and in another file of {self.path}")
            tensors |= found
        if absent := listed.keys() - tensors.keys():
            raise ValueError(
                f"the index lists {min(absent)} in {listed[min(absent)]}, which lacks it"
            )
        return tensors


def _visible(folder: Path, pattern: str) -> list[Path]:
    """macOS leaves a hidden ._NAME beside each file that it copies."""
    return sorted(file for file in folder.glob(pattern) if not file.name.startswith("."))


def _locate(path: Path, stems: tuple[str, ...]) -> tuple[list[Path], dict[str, Path]]:
    """The files to open, and the file of each key that an index promises."""
    if path.is_dir():
        indexes = _visible(path, "*.safetensors.index.json")
        if len(indexes) > 1:
            raise ValueError(f"{path} has several indexes; name one of {[i.name for i in indexes]}")
        if indexes:
            return _locate(indexes[0], stems)
        if files := _visible(path, "*.safetensors"):
            return files, {}
        raise FileNotFoundError(f"{path} holds no .safetensors file")
    if path.suffix != ".json":
        return [path], {}
    homes = read_json(path).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(file, str) for file in homes.values()):
        raise ValueError(f"{path} is not a safetensors index: it has no map of keys to files")
    listed = {key: path.parent / file for key, file in homes.items() if key.startswith(stems)}
    return sorted(set(listed.values())), listed
