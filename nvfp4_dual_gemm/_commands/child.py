"""Runs a command on someone's file in a child, since that file may exit or crash at any point."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

_VERDICT = "NVFP4_VERDICT_FILE"
_MAIN = "from nvfp4_dual_gemm._commands import main; main()"
_PR_SET_PDEATHSIG = 1


def isolated(file: Path, arguments: Sequence[str], run: Callable[[], int]) -> int:
    """What `run` returns in a child with these arguments. Its exit status would be no proof."""
    if verdict := os.environ.pop(_VERDICT, None):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        status = run()
        Path(verdict).write_text(str(status))
        return status
    with tempfile.NamedTemporaryFile("r") as written:
        script = f"import sys; sys.path = {[*map(str, sys.path)]!r}; {_MAIN}"
        sys.stdout.flush()
        ended = subprocess.run(
            [sys.executable, "-c", script, *arguments],
            env=os.environ | {_VERDICT: written.name},
        ).returncode
        if verdict := written.read():
            return int(verdict)
    how = f"status {ended}" if ended >= 0 else f"signal {-ended} ({signal.strsignal(-ended)})"
    raise RuntimeError(f"{file.name} ended the process with {how}, before the command was done")


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keeps progress, and whatever a file or its compiler prints, out of a report."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)
