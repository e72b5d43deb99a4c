"""Finds the kernel that a command is to run."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from torch import Tensor

from nvfp4_dual_gemm import _paths

Data = Sequence[Tensor]
Kernel = Callable[[Data], Tensor]

_RUNNER = Path(__file__).parents[1] / "emulator" / "submitted" / "runner"


def load_kernel(file: Path | None) -> Kernel:
    """The custom_kernel of `file`, or ours, built beforehand."""
    if file is None:
        print("loading submission.py; a first build takes under a minute", file=sys.stderr)
        _paths.submission().operators()
        return _paths.submission().custom_kernel
    # As under the contest's runner, it may import task, reference and utils: its own, or else ours.
    sys.path[:0] = map(str, (file.parent, _paths.ROOT, _RUNNER))
    kernel = getattr(_paths.import_file(file, "submission"), "custom_kernel", None)
    if not callable(kernel):
        raise RuntimeError(f"{file} defines no function custom_kernel")
    return kernel
