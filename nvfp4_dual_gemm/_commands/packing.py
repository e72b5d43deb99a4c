"""Makes the kernels for every GPU fit one file, with room to spare.

The files that a reader came for keep all their comments. The others lose theirs, are indented with
tabs, and are joined into a few. No token of code changes.
"""

import re
from collections.abc import Callable, Mapping

from nvfp4_dual_gemm import _sources
from nvfp4_dual_gemm._sources import CONTEST_KERNELS, CONTEST_LAUNCHER, INCLUDE

# The files that take in the others. Both compilers read the first, and a GPU one of the last two.
_SHARED = "ops/contest/plan.h"
_HOSTS = _SHARED, CONTEST_LAUNCHER, CONTEST_KERNELS, "ops/contest/sm100.cuh", "ops/contest/sm90.cuh"


def packed(sources: Mapping[str, str], is_read: Callable[[str], bool]) -> dict[str, str]:
    """`sources` has each file after its includes."""
    needs = {host: _sources.gather([host], without=set(_HOSTS) - {host}) for host in _HOSTS}
    parts = {host: [f'#include "{_SHARED}"\n'] for host in _HOSTS} | {_SHARED: ["#pragma once\n"]}
    kept = {}
    for file, text in sources.items():
        users = [host for host in _HOSTS if file in needs[host]]
        host = users[0] if len(users) == 1 or users[0] == _SHARED else CONTEST_KERNELS
        # Each file now stands once, after all that it needs. Only the choice of a GPU is left.
        text = INCLUDE.sub(lambda line: line[0] * (line[1] in _HOSTS[-2:]), text)
        text = re.sub(r"\n\n\n+", "\n\n", text.replace("#pragma once\n", ""))
        if is_read(file):
            kept[file] = text
            parts[host].append(f'#include "{file}"\n')
        else:
            parts[host].append(f"\n// {file}{_bare(text)}")
    return kept | {host: _joined(texts) for host, texts in parts.items()}


def _bare(text: str) -> str:
    """A line that continues a statement stands two tabs further in than its start."""
    lines, depth, is_start = [], 0, True
    for line in re.sub(r"\n *//.*|  +//.*", "", "\n" + text).split("\n"):
        code = re.sub(r" +\\$", r" \\", line.lstrip())
        own = (len(line) - len(line.lstrip()) + 1) // 2
        if code and not code.startswith("#"):
            depth, is_start = own if is_start else depth, code.endswith((";", "{", "}", ":"))
        lines.append("\t" * min(own, depth + 2) + code)
    return re.sub(r"\A\n+", "\n", "\n".join(lines))


def _joined(texts: list[str]) -> str:
    """The system's headers come first and once, and a namespace stays open while it can."""
    text = "".join(texts)
    headers = sorted(set(re.findall(r"#include <.*>\n", text)))
    text = re.sub(r"(#include <.*>\n+)", "", text)
    reopened = (
        r"(?s)(namespace ([\w:]+) \{\n(?:(?!\nnamespace ).)*)\n\}\n(\n// \S+\n)namespace \2 \{\n\n"
    )
    while (shorter := re.sub(reopened, r"\1\3", text)) != text:
        text = shorter
    return "".join(headers) + text
