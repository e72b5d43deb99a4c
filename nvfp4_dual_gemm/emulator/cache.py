"""Folders of build products, each used by one process at a time and never with a damaged file."""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from nvfp4_dual_gemm import _jit

_PRODUCTS = (".o", ".a", ".so")


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


@contextlib.contextmanager
def folder(label: str, files: Mapping[str, str]) -> Iterator[Path]:
    """Holds the folder that belongs to `files`, with them in it.

    Build tools go by dates, so a product that has changed since the last holder left is removed.
    """
    place = _jit.cache_root() / "emulator" / f"{label}-{digest(repr(files).encode())}"
    with _jit.holding(place):
        whole = _contents(place / "digests").split()
        for product, found in _products(place).items():
            if found not in whole:
                product.unlink()
        for name, text in files.items():
            if _contents(place / name) != text.encode():
                (place / name).parent.mkdir(parents=True, exist_ok=True)
                (place / name).write_bytes(text.encode())
        try:
            yield place
        finally:
            (place / "digests").write_bytes(b"\n".join(_products(place).values()))


def _products(place: Path) -> dict[Path, bytes]:
    products = (file for file in place.rglob("*") if file.suffix in _PRODUCTS and file.is_file())
    return {file: digest(file.read_bytes()).encode() for file in products}


def _contents(file: Path) -> bytes:
    return file.read_bytes() if file.exists() else b""
