"""Brings a folder of the cache up to date, with ninja."""

import fcntl
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nvfp4_dual_gemm import _jit

# Commands name nothing in the cache by its full path, which compilers would split at a comma.
_RULES = """
rule run
  command = $line
  description = $out
rule compile
  command = $line -MD -MF $out.d
  description = $out
  depfile = $out.d
  deps = gcc
"""


@dataclass(frozen=True)
class Step:
    """A command that makes `output`. One with no `inputs` is a compiler, and is asked for them."""

    output: str
    command: Sequence[object]
    purpose: str  # Completes "the emulator could not".
    inputs: Sequence[str] = ()

    def statement(self) -> str:
        line = shlex.join(map(str, self.command)).replace("$", "$$")
        rule = "run" if self.inputs else "compile"
        return f"build {self.output}: {rule} {' '.join(self.inputs)}\n  line = {line}\n"


def cpu_count() -> int:
    return len(os.sched_getaffinity(0))


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def build(label: str, steps: Sequence[Step], files: Mapping[str, str] | None = None) -> Path:
    """Writes `files` in a folder that belongs to them and to `steps`, and runs what is due."""
    files = {"build.ninja": _RULES + "".join(step.statement() for step in steps), **(files or {})}
    folder = _jit.cache_root() / "emulator" / f"{label}-{digest(repr(files).encode())}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # ninja has no lock of its own.
            for name, text in files.items():
                if _contents(folder / name) != text.encode():
                    (folder / name).write_bytes(text.encode())
            _update(folder, steps)
    except OSError as error:
        raise RuntimeError(
            f"the emulator cannot build in {folder.parent}: {error}. "
            "Set TORCH_EXTENSIONS_DIR to a folder on a local disk."
        ) from error
    return folder


def _update(folder: Path, steps: Sequence[Step]) -> None:
    """ninja goes by dates, so a digest beside each output tells whether it is still whole."""
    seals = {folder / step.output: folder / f"{step.output}.digest" for step in steps}
    for output, seal in seals.items():
        if digest(_contents(output)).encode() != _contents(seal):
            output.unlink(missing_ok=True)
    child = subprocess.run(
        [_program(), f"-j{cpu_count()}"], cwd=folder, capture_output=True, errors="replace"
    )
    if "no work to do" not in child.stdout:
        for output, seal in seals.items():
            seal.write_text(digest(_contents(output)) if output.exists() else "")
    if child.returncode:
        raise RuntimeError(_explain(child.stdout + child.stderr, steps))


def _explain(log: str, steps: Sequence[Step]) -> str:
    failure = re.search(r"^FAILED: (?:\[.*?\] )?(\S+).*\n.*\n((?s:.*))", log, re.MULTILINE)
    if not failure:
        return f"the emulator could not run ninja:\n{log}"
    purpose = next(step.purpose for step in steps if step.output == failure[1])
    lines = failure[2].splitlines()
    errors = [line for line in lines if re.search("error|fatal|undefined", line)] or lines
    return f"the emulator could not {purpose}:\n" + "\n".join(errors[:20])


def _contents(file: Path) -> bytes:
    return file.read_bytes() if file.exists() else b""


def _program() -> str:
    if found := shutil.which("ninja", path=sysconfig.get_path("scripts")) or shutil.which("ninja"):
        return found
    raise RuntimeError("the emulator needs ninja: run `pip install ninja`")
