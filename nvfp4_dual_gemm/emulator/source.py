"""A CUDA source, and what nvcc is to be told about it."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from nvfp4_dual_gemm import _jit, _paths

AnyPath = str | os.PathLike[str]

_OURS = Path(__file__).with_name("entries") / "ours.cu"
TARGETS = {80: "80", 86: "86", 89: "89", 90: "90a", 100: "100a", 120: "120f"}  # As in gpu.h.


@dataclass(frozen=True)
class Source:
    path: AnyPath | None = None  # Our kernels, by default.
    arch: int = 100  # Ten times the compute capability.
    include: Sequence[AnyPath] = ()  # Folders that are searched ahead of csrc/.
    defines: Sequence[str] = ()  # NAME or NAME=value.
    csrc: AnyPath | None = None  # Another copy of csrc/.

    @property
    def file(self) -> Path:
        file = Path(self.path or _OURS).resolve()
        if not file.is_file():
            raise RuntimeError(f"source must be a .cu file, but {file} is no file")
        return file

    def flags(self) -> list[str]:
        if self.arch not in TARGETS:
            raise RuntimeError(f"arch must be one of {[*TARGETS]}, but is {self.arch}")
        own, own_folders = _split_folders(without_target(_flags_line(self.file)))
        folders = [*self.include, *(self.file.parent / folder for folder in (".", *own_folders))]
        return [
            *("--expt-relaxed-constexpr", *own, *target_flags(self.arch)),
            f"-DNVFP4_ARCH={_jit.arch(TARGETS[self.arch])}",
            *(f"-D{define}" for define in self.defines),
            *map(include_flag, [*folders, self.csrc or _paths.CSRC]),
        ]


def target_flags(arch: int) -> list[str]:
    """nvcc stops at PTX, and leaves it legible in the object file."""
    target = f"compute_{TARGETS[arch]}"
    return [f"-gencode=arch={target},code={target}", "-lineinfo", "-Xfatbin=-compress=false"]


def include_flag(folder: AnyPath) -> str:
    return f'-I"{Path(folder).resolve()}"'  # Without quotes, nvcc takes a comma to part a list.


def without_target(flags: Iterable[str]) -> list[str]:
    kept, words = [], iter(flags)
    for word in words:
        name, equals, _ = word.partition("=")
        if not re.fullmatch("-gencode|-arch|-code|--generate-code|--gpu-(architecture|code)", name):
            kept.append(word)
        elif not equals:
            next(words, None)
    return kept


def _flags_line(file: Path) -> list[str]:
    text = file.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise RuntimeError(f"{file} must be saved as UTF-8, but has the zero bytes of UTF-16")
    line = re.search(r"^// Flags:(.*)", text, re.MULTILINE)
    try:
        return shlex.split(line[1] if line else "")
    except ValueError as error:
        raise RuntimeError(
            f"the `// Flags:` line of {file} is split as a shell would, and fails with "
            f'"{error}". Put a word that has an apostrophe in double quotes.'
        ) from None


def _split_folders(flags: Iterable[str]) -> tuple[list[str], list[str]]:
    others, folders, words = [], [], iter(flags)
    for word in words:
        if word.startswith("-I"):
            folders.append(word[2:].removeprefix("=") or next(words, "."))
        else:
            others.append(word)
    return others, folders
