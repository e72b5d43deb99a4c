"""Where the shipped files are: at the top of a checkout, or inside the installed package."""

import functools
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

_PACKAGE = Path(__file__).resolve().parent

ROOT = _PACKAGE / "_shipped" if (_PACKAGE / "_shipped").is_dir() else _PACKAGE.parent
CSRC = ROOT / "csrc"
SUBMISSION = ROOT / "submission.py"
BUILDER = _PACKAGE / "_jit.py"
PREBUILT = _PACKAGE / "_prebuilt"  # The binaries that `make wheel` packs.


def import_file(path: Path, name: str) -> ModuleType:
    """Imports the Python file at `path` as the module `name`."""
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise RuntimeError(f"{path} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def submission() -> ModuleType:
    """Our submission.py, whatever else goes by that name. Importing it builds nothing."""
    return import_file(SUBMISSION, "_nvfp4_submission")


@functools.cache
def reference() -> ModuleType:
    """Our reference.py, whatever else goes by that name."""
    return import_file(ROOT / "reference.py", "_nvfp4_reference")
