"""Brings a folder of the cache up to date, with ninja."""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nvfp4_dual_gemm.emulator import cache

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


def build(label: str, steps: Sequence[Step], files: Mapping[str, str] | None = None) -> Path:
    """Writes `files` in a folder that belongs to them and to `steps`, and runs what is due."""
    script = _RULES + "".join(step.statement() for step in steps)
    with cache.folder(label, {"build.ninja": script, **(files or {})}) as folder:
        command = [_program(), f"-j{cpu_count()}"]
        child = subprocess.run(command, cwd=folder, capture_output=True, errors="replace")
    if child.returncode:
        raise RuntimeError(_explain(child.stdout + child.stderr, steps))
    return folder


def _explain(log: str, steps: Sequence[Step]) -> str:
    failure = re.search(r"^FAILED: (?:\[.*?\] )?(\S+).*\n.*\n((?s:.*))", log, re.MULTILINE)
    if not failure:
        return f"the emulator could not run ninja:\n{log}"
    purpose = next(step.purpose for step in steps if step.output == failure[1])
    lines = failure[2].splitlines()
    errors = [line for line in lines if re.search("error|fatal|undefined", line)] or lines
    return f"the emulator could not {purpose}:\n" + "\n".join(errors[:20])


def _program() -> str:
    if found := shutil.which("ninja", path=sysconfig.get_path("scripts")) or shutil.which("ninja"):
        return found
    raise RuntimeError("the emulator needs ninja: run `pip install ninja`")
