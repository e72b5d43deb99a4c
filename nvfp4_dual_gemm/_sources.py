"""Gathers the files of csrc/ that a build needs."""

import posixpath
import re
from collections.abc import Collection, Sequence

from nvfp4_dual_gemm import _paths

CONTEST_LAUNCHER, CONTEST_KERNELS = "bindings/contest/launcher.cpp", "ops/contest/any_gpu.cu"

INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"]+)"\n?', re.MULTILINE)


def gather(roots: Sequence[str], without: Collection[str] = ()) -> dict[str, str]:
    """The text of `roots` and of all that they include, by path, each file after its includes."""
    csrc = _paths.CSRC
    texts: dict[str, str] = {}

    def visit(file: str, chain: tuple[str, ...]) -> None:
        if file in texts or file in chain or file in without:
            return
        if not (csrc / file).is_file():
            raise RuntimeError(f"{' includes '.join((*chain, file))}, which is not in {csrc}")
        text = (csrc / file).read_text(encoding="utf-8")
        for included in INCLUDE.findall(text):
            visit(posixpath.normpath(included), (*chain, file))
        texts[file] = text

    for root in roots:
        visit(root, ())
    return texts
