"""Gives this process an emulated GPU, for good. Only a process made for one file may call this."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from nvfp4_dual_gemm._library.memory_rules import span_bytes
from nvfp4_dual_gemm.emulator import binding
from nvfp4_dual_gemm.emulator.report import Report, judge
from nvfp4_dual_gemm.emulator.submitted import toolkit

Data = Sequence[torch.Tensor]

_NAMES = (
    "a",
    "b1",
    "b2",
    "sfa",
    "sfb1",
    "sfb2",
    "sfa_blocked",
    "sfb1_blocked",
    "sfb2_blocked",
    "c",
)
_OTHER_LANGUAGES = {"triton": "Triton", "cutlass": "the CuTe DSL", "tilelang": "TileLang"}
_B200 = SimpleNamespace(
    name="NVIDIA B200",
    major=10,
    minor=0,
    multi_processor_count=148,
    max_threads_per_multi_processor=2048,
    warp_size=32,
    total_memory=180 << 30,
    L2_cache_size=126 << 20,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=227 << 10,
    shared_memory_per_multiprocessor=228 << 10,
)
_RTX_5090 = SimpleNamespace(
    name="NVIDIA GeForce RTX 5090",
    major=12,
    minor=0,
    multi_processor_count=170,
    max_threads_per_multi_processor=1536,
    warp_size=32,
    total_memory=32 << 30,
    L2_cache_size=96 << 20,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=99 << 10,
    shared_memory_per_multiprocessor=100 << 10,
)
_GPUS = {100: _B200, 120: _RTX_5090}


class Submission:
    """A file's custom_kernel, on the emulated GPU."""

    def __init__(
        self,
        file: Path,
        load: Callable[[Path], Any],
        device: binding.Device,
        strict: bool,
        arch: int,
    ) -> None:
        self._file, self._device, self._strict, self._arch = file, device, strict, arch
        self._kernel, _ = self._watch(functools.partial(load, file))

    def run(self, data: Data) -> tuple[Any, Report]:
        """Takes the ten tensors on the CPU, and gives the output there."""
        on_gpu = tuple(map(torch.ops.nvfp4_emulator.lend, data))
        memory = [
            binding.Memory(name, tensor.data_ptr(), span_bytes(tensor), name == "c")
            for name, tensor in zip(_NAMES, data, strict=True)
        ]
        output, report = self._watch(functools.partial(self._kernel, on_gpu), memory)
        if data[-1].numel() and not report.launches:
            raise RuntimeError(f"{self._file.name} launched no kernel, so nothing was emulated")
        if not isinstance(output, torch.Tensor):
            return output, report
        if not output.is_cuda:
            raise RuntimeError(f"the output's device must be cuda:0, but is {output.device}")
        return output.cpu(), report

    def _watch(
        self, action: Callable[[], Any], memory: Sequence[binding.Memory] = ()
    ) -> tuple[Any, Report]:
        self._device.begin(self._arch)
        self._device.map(memory)
        try:
            result = action()
        except Exception as error:
            if (answer := self._device.report())["fault"]:
                judge(answer, self._strict)  # It says more than the status that the file got.
            if reason := self._explain(error):
                raise RuntimeError(f"{self._file.name} {reason}") from error
            raise
        return result, judge(self._device.report(), self._strict)

    @staticmethod
    def _explain(error: Exception) -> str | None:
        if isinstance(error, ModuleNotFoundError):
            if language := _OTHER_LANGUAGES.get((error.name or "").partition(".")[0]):
                return f"needs {language}, and the emulator runs only CUDA that nvcc compiles"
            return f"needs the Python module {error.name}, which is not installed"
        text, advice = str(error), "Put its folder in CPATH."
        if missing := re.search(r"fatal error: (\S+): No such file", text):
            return f"needs the header {missing[1]}, which is not installed. {advice}"
        if text.startswith("Error building extension"):
            errors = re.findall(r"(?m)^.*(?:error ?:|fatal|cannot find|Syntax error).*", text)
            if empty := re.search(rf'"(\S+ {toolkit.NO_CUTLASS})"', text):
                return "\n".join([f"does not build. {empty[1]}. {advice}", *errors[:3]])
            return "\n".join(["does not build:", *errors[:20]])
        if re.search("NVIDIA driver|CUDA driver|No CUDA GPUs|no CUDA-capable", text):
            return f"uses a part of torch.cuda that the emulator does not stand in for: {text}"
        return None


@contextlib.contextmanager
def loaded(
    file: Path, load: Callable[[Path], Any], strict: bool, arch: int = 100
) -> Iterator[Submission]:
    """`load` imports the file and returns its custom_kernel."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    library = toolkit.runtime()
    with toolkit.installed(library, file, arch):
        device = binding.Device(library)
        device.attach_to_torch()
        _answer_as(_GPUS[arch])
        _build_quietly()
        sys.modules.update(dict.fromkeys(_OTHER_LANGUAGES))  # type: ignore[arg-type]
        yield Submission(file, load, device, strict, arch)


def _answer_as(gpu: SimpleNamespace) -> None:
    queue = SimpleNamespace(cuda_stream=0, synchronize=lambda: None)
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_properties": gpu,
        "current_stream": queue,
        "default_stream": queue,
        "device": contextlib.nullcontext(),
        **dict.fromkeys(("_lazy_init", "init", "set_device", "synchronize", "empty_cache")),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)

    def refuse(kind: type, *_: object, **__: object) -> None:
        raise RuntimeError(f"the emulator does not stand in for torch.cuda.{kind.__name__}")

    for kind in (torch.cuda.CUDAGraph, torch.cuda.Event, torch.cuda.Stream):
        kind.__new__ = refuse  # type: ignore[assignment]

    class Generator(torch.Generator):  # Random numbers are drawn by the CPU's kernels too.
        def __new__(cls, device: object = None) -> "Generator":
            return super().__new__(cls)

    torch.Generator = Generator  # type: ignore[misc]


def _build_quietly() -> None:
    """A build that is not verbose keeps the compiler's output for its exception."""
    from torch.utils import cpp_extension  # It reads CUDA_HOME as it is imported.

    def quietly(builder: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return builder(*arguments, **options | {"verbose": False})

    for name in ("load", "load_inline"):
        setattr(cpp_extension, name, functools.partial(quietly, getattr(cpp_extension, name)))
