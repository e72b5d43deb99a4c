"""Calls a built library. The structures mirror include/emulator_entry.h and host/session.cpp."""

import ctypes
import json
import tempfile
import threading
from collections.abc import Iterable, Mapping, Sequence
from ctypes import POINTER, c_char_p, c_double, c_int, c_int64, c_uint64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nvfp4_dual_gemm.emulator import cache, ninja

Value = torch.Tensor | int | float | str | None

_MAX_RANK = 6


class Memory(NamedTuple):
    """A stretch of memory that kernels may touch."""

    name: str
    address: int
    size: int
    writable: bool


class TensorView(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_char_p),
        ("device", c_int),
        ("rank", c_int),
        ("sizes", c_int64 * _MAX_RANK),
        ("strides", c_int64 * _MAX_RANK),
    )


class _Argument(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("kind", c_int),
        ("tensor", TensorView),
        ("integer", c_int64),
        ("real", c_double),
        ("text", c_char_p),
    )


class _Arguments(ctypes.Structure):
    _fields_ = (("list", POINTER(_Argument)), ("count", c_int))


class _Memory(ctypes.Structure):
    _fields_ = (("name", c_char_p), *((name, c_uint64) for name in Memory._fields[1:]))


class _Settings(ctypes.Structure):
    _fields_ = (
        ("clusters", POINTER(c_uint64)),
        *((name, c_uint64) for name in ("count", "arch", "sms", "host_threads", "seeded", "seed")),
        ("crowded", c_uint64),
    )


def view_of(tensor: torch.Tensor, dtype: torch.dtype) -> TensorView:
    """The CPU is the emulated GPU, number 0."""
    name = str(dtype).removeprefix("torch.").encode()
    sizes, strides = tuple(tensor.shape[:_MAX_RANK]), tensor.stride()[:_MAX_RANK]
    return TensorView(tensor.data_ptr(), name, 0, tensor.dim(), sizes, strides)


def pack(arguments: Mapping[str, Value]) -> Any:
    """What emulator_entry takes."""
    present = [_argument(name, value) for name, value in arguments.items() if value is not None]
    return ctypes.byref(_Arguments((_Argument * len(present))(*present), len(present)))


def _argument(name: str, value: Value) -> _Argument:
    if isinstance(value, torch.Tensor):
        return _Argument(name.encode(), 0, tensor=view_of(value, value.dtype))
    if isinstance(value, int):
        return _Argument(name.encode(), 1, integer=value)
    if isinstance(value, float):
        return _Argument(name.encode(), 2, real=value)
    if isinstance(value, str):
        return _Argument(name.encode(), 3, text=value.encode())
    raise RuntimeError(f"{name} must be a tensor, a number or a str, but is {type(value).__name__}")


class Device:
    """A loaded library. Each is a GPU of its own, which serves whoever holds its `lock`."""

    def __init__(self, library: Path) -> None:
        self.lock = threading.Lock()
        self._library = ctypes.CDLL(str(library))

    def begin(
        self,
        arch: int = 100,
        seed: int | None = None,
        sms: int | None = None,
        clusters: Sequence[int] = (),
        crowded: bool = False,
    ) -> None:
        chosen = (c_uint64 * len(clusters))(*clusters), len(clusters)
        settings = _Settings(
            *chosen, arch, sms or 0, ninja.cpu_count(), seed is not None, seed or 0, crowded
        )
        self._library.emulator_begin(ctypes.byref(settings))

    def map(self, memory: Iterable[Memory]) -> None:
        stretches = [_Memory(each.name.encode(), *each[1:]) for each in memory]
        self._library.emulator_map((_Memory * len(stretches))(*stretches), c_uint64(len(stretches)))

    def call(self, arguments: Mapping[str, Value]) -> None:
        self._library.emulator_call(self._library.emulator_entry, pack(arguments))

    def attach_to_torch(self) -> None:
        self._library.emulator_attach_to_torch()

    def report(self) -> dict[str, Any]:
        """All that has happened since `begin`."""
        report: dict[str, Any] = json.loads(self.ask("emulator_report"))
        return report

    def ask(self, function: str) -> str:
        """Calls one of the library's functions that answer with text."""
        exported = getattr(self._library, function)
        exported.restype = c_char_p
        answer: bytes = exported()
        return answer.decode(errors="replace")


_DEVICES: dict[str, Device] = {}


def device(library: Path) -> Device:
    image = library.read_bytes()
    if (key := cache.digest(image)) not in _DEVICES:
        # From a copy: the loader knows a library by its name, and a rebuild would keep that.
        with tempfile.NamedTemporaryFile(dir=library.parent) as copy:
            Path(copy.name).write_bytes(image)
            _DEVICES[key] = Device(Path(copy.name))
    return _DEVICES[key]
