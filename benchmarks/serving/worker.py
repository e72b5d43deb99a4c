"""What a case's process runs. A spawned process could not import it from __main__.py."""

import os
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from .cases import Case


def work(case: Case, folder: Path, profile: bool, pipe: Connection) -> None:
    """Starts at the first message, and measures at the second."""
    folder.mkdir(exist_ok=True)
    with (folder / "log").open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
        from . import measure

        pipe.recv()
        llm = measure.start(case, folder)
        pipe.send(measure.probe(llm))
        pipe.recv()
        pipe.send(measure.figures(llm, profile))
