"""Imports a module once torch is imported, without being the one to spend seconds on torch."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType


def import_after_torch(follower: str) -> None:
    if sys.modules.get("torch"):
        import_module(follower)
        return

    class Loader(SourceFileLoader):
        def exec_module(self, module: ModuleType) -> None:
            super().exec_module(module)
            import_module(follower)

    class Finder:
        def find_spec(self, name: str, path: Sequence[str] | None, *_: object) -> ModuleSpec | None:
            spec = PathFinder.find_spec(name, path) if name == "torch" else None
            if spec is None or type(spec.loader) is not SourceFileLoader:
                return None
            spec.loader = Loader(name, spec.loader.path)
            return spec

    sys.meta_path.insert(0, Finder())
